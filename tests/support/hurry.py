"""The entrypoint with shorter waits, for what would otherwise take minutes to show."""


def hurried(**seconds):
    """A command. `features__state_secret__AUDIT_SECONDS=2` sets that constant of containerboot.features.state_secret."""
    lines = []
    for name, value in seconds.items():
        module, _, constant = f"containerboot.{name.replace('__', '.')}".rpartition(".")
        lines += [f"import {module}", f"assert {module}.{constant}", f"{module}.{constant} = {value}"]
    return ["python", "-c", "; ".join([*lines, "from containerboot.__main__ import main", "main()"])]
