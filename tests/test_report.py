from unittest import mock

from transformer import report


def test_the_time_left_does_not_count_what_came_before_the_first_update(capsys):
    with (
        mock.patch.object(report, "time", mock.Mock(monotonic=iter([0, 60, 65, 70]).__next__)),
        report.progress("Training", 1001) as show,
    ):
        for done in (1, 51, 101):
            show(done)
    assert capsys.readouterr().err == "Training 1/1,001\nTraining 101/1,001  0:01:30 left\n"
