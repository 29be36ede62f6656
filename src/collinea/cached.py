"""Setting and clearing a `cached_property`. No other code writes to a frozen object's `__dict__`."""


def set_cached_default(instance: object, name: str, value: object) -> None:
    """Store an already computed `value` for the cached property `name`, unless it has one."""
    instance.__dict__.setdefault(name, value)


def clear_cached_value(instance: object, name: str) -> None:
    """Discard the value of the cached property `name`, which is recomputed on the next access."""
    instance.__dict__.pop(name, None)
