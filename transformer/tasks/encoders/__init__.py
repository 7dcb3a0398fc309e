"""What an encoder learns and does: masked words, classes of texts or pictures, and vectors."""
