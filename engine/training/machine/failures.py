"""What an error of torch's means."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".:")[:200] or type(error).__name__
