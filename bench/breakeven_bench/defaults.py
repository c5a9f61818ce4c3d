"""The defaults and limits of `analyze`. They stand apart so that its `--help` imports no more."""

MOONCAKE_BLOCK_SIZE = 512
OUTPUT_TOKENS = 256
MOST_REPLICAS = 256
