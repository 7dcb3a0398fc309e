"""Limits on input, set well above real use. docs/limits.md lists them."""

LINE_BYTES = 16 * 2**20
CONFIG_BYTES = 2**20
CONFIG_DEPTH = 16
IMAGE_PIXELS = 80_000_000
BEAM_WIDTH = 128
NEW_TOKENS = 131_072
ROW_LENGTH = 131_072
