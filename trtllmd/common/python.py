"""How trtllmd starts more of itself."""

import os
import sys

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def python_argv(module: str, *args: str, bare: bool = False) -> list[str]:
    """Run `module.main()`. A `bare` one sees only the standard library, and starts faster."""
    # Not `-m`: that would import from whichever folder the daemon was started in.
    code = (
        "import sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv.pop(1)]; "
        f"from {module} import main; sys.exit(main())"
    )
    return [sys.executable, *(("-I", "-S") if bare else ()), "-c", code, _ROOT, *args]
