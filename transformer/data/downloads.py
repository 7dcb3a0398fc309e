"""The files of the named sets: where they are published, and what they must contain."""

import hashlib
import http.client
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from transformer.data.examples import file_hash
from transformer.data.locations import cache_dir, data_dir
from transformer.data.output import replacing
from transformer.errors import UserError
from transformer.report import log

TIMEOUT_SECONDS = 30
DOWNLOAD_BYTES = 2**26
"""Far more than any of these files, so that a faulty server cannot fill the memory."""


@dataclass(frozen=True)
class Published:
    """A publisher's folder at one commit."""

    folder: str
    """Its place under `$TRANSFORMER_DATA`."""
    url: str
    hashes: dict[str, str]
    """The SHA-256 of each file."""

    def fetch(self, name: str) -> str:
        """The path of a checked copy: the user's own, the cached one, or a new download."""
        own = data_dir()
        if own and (path := own / self.folder / name).is_file():
            if file_hash(path) != self.hashes[name]:
                raise UserError(
                    f"{path} differs from the published file. Remove it to have it downloaded, "
                    "or give your own files with data.train, data.valid and data.test."
                )
            return str(path)
        path = cache_dir() / "downloads" / self.folder / name
        if not (path.is_file() and file_hash(path) == self.hashes[name]):
            self._download(name, path)
        return str(path)

    def _download(self, name: str, path: Path) -> None:
        url = f"{self.url}/{name}"
        remedy = f"Try again, or put the file at $TRANSFORMER_DATA/{self.folder}/{name}."
        log.info(f"Downloading {url}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                content = response.read(DOWNLOAD_BYTES)
        except (OSError, http.client.HTTPException) as error:
            raise UserError(f"Cannot download {url}: {error}. {remedy}") from None
        if hashlib.sha256(content).hexdigest() != self.hashes[name]:
            raise UserError(f"The download of {url} has the wrong SHA-256. {remedy}")
        with replacing(path, binary=True) as file:
            file.write(content)


_GITHUB = "https://raw.githubusercontent.com"
_MULTI30K = f"{_GITHUB}/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1"

MULTI30K_RAW = Published(
    "multi30k/raw",
    f"{_MULTI30K}/raw",
    {
        "test_2016_flickr.de.gz": (
            "9204244e408ccb38d2a55cfcd344df15005fc42a07a6e55ca6c52b6ababb8cc8"
        ),
        "test_2016_flickr.en.gz": (
            "611d361c6334bc7246101d48097c13cf5c4413c5befc793cc629934359d532d9"
        ),
        "test_2016_flickr.fr.gz": (
            "6d326e188d259fb1d04ac19eae3af956559b3a0b93d7635e56c90987c40c8b90"
        ),
        "train.de.gz": "726e39b2fa9eb9ffb6dc763fb35a179f80fae06ffc5d28b6ace5faa883de28a6",
        "train.en.gz": "d79cfa999dd4c51d2cb42499b6796d5a882c3a8a961923c25a898c90f8bbd56f",
        "train.fr.gz": "622e75069e9f4c577425c4f277116ce66e63a2401c0a2312d90073cb12379a3c",
        "val.de.gz": "f0cba2f995189cf5770f29a8a9a537a3ad3f51657ad873405082ff6863a5e75a",
        "val.en.gz": "14f7d25ddd868909a9213e361768460edcacdd6ab9d1e77b92560dc10c10dc28",
        "val.fr.gz": "ca3106f1a72390591d25f6c45cb4cd39dec4cd3f123e099748a3ce5256c160e9",
    },
)

MULTI30K_TOKENISED = Published(
    "multi30k/tok",
    f"{_MULTI30K}/tok",
    {
        "test_2016_flickr.lc.norm.tok.de": (
            "c6a33d39d48f9f510de147651316cd9d918e09ad0219df734a2f16b6baccacc4"
        ),
        "test_2016_flickr.lc.norm.tok.en": (
            "5b7f32627cf99eced828311b955dae9800bb52bc8b91cf8b6526829e605b29d2"
        ),
        "train.lc.norm.tok.de": "cb5a23529b65ec2061f1dc446192a9c37382b63cc75f81a0be59d34894b3a505",
        "train.lc.norm.tok.en": "08925f8e0572bcd5a006702fc5fe20e2d77c6917d4eebd576fc20de6693c2119",
        "val.lc.norm.tok.de": "97232bd273eceb7207f689527386a97e4be2616b18ada47576bdaf96c8ae1f00",
        "val.lc.norm.tok.en": "46573ce391ae227f1c72f873392436a20ef18e0a6d518098cfbd70b77c8572ec",
    },
)

SHAKESPEARE = Published(
    "shakespeare",
    f"{_GITHUB}/karpathy/char-rnn/6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e/data/tinyshakespeare",
    {
        "input.txt": "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    },
)

BANKING77 = Published(
    "banking77",
    f"{_GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b"
    "/banking_data",
    {
        "test.csv": "d12d6e3bc4c3103966ae786dc435913c0c563dfa328f5a3646d0e62cfeeb474d",
        "train.csv": "b06e26ac675513959a63135f11b94ea7786ed02da65db93a5650d8838cbc664b",
    },
)

NTREX = Published(
    "ntrex",
    f"{_GITHUB}/MicrosoftTranslator/NTREX/8561f6a622db9edad1217683e5c83daefd8bb2bf/NTREX-128",
    {
        "newstest2019-ref.deu.txt": (
            "259d7406a07b63e6b5b9c4a22fb76b85e2578a3fa0a4e541a50f4f7348e5c1b2"
        ),
        "newstest2019-ref.zho-CN.txt": (
            "8bcd6f0868d33f26c8da12f55a82f66088a7b60a5f7b0b1a99dcec51daa8054a"
        ),
        "newstest2019-src.eng.txt": (
            "389e8f5796c66db4f646dfad33e1ec622d74767af5ef112b42a1f2cd814df3cc"
        ),
    },
)
