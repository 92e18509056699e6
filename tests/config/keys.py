from trtllmd.config.keys import Section, keys_of


def dotted(keys):
    """Every key's full name, tables included."""
    for name, key in keys.items():
        yield name
        if isinstance(key.takes, Section):
            yield from (f"{name}.{inner}" for inner in dotted(keys_of(key.takes.model)))
