"""The defaults that flags show. They stand apart so that `--help` imports no more."""

# Eight full batches. Batch jobs do send a thousand requests at once, and must not be refused.
MAX_QUEUED_PER_ENGINE = 2048
