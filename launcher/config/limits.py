"""What a config may cost to read. Each limit is far above any real file."""

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 32
# Keys count too. Counted with aliases expanded: a small file must not unfold into a huge one.
MAX_VALUES = 20_000
MAX_CHARACTERS = 4 * MAX_BYTES
# A file that is wrong throughout gets a screenful, not thousands of lines.
MAX_PROBLEMS = 50
