"""Ctrl-C gives one line and the status 130, wherever it lands."""

import subprocess
import sys

import pytest

PRESS = "import signal; signal.raise_signal(signal.SIGINT)"
WAIT = "import time; time.sleep(20); print('not interrupted')"
MOMENTS = {
    "plainly": f"{PRESS}; {WAIT}",
    "in an import, which is let finish": f"import slow; assert slow.is_whole; {WAIT}",
    "in a finaliser": f"type('A', (), {{'__del__': lambda _: exec({PRESS!r})}})(); {WAIT}",
    "where a library raises another error": (
        f"try: exec({PRESS!r})\nexcept KeyboardInterrupt: raise RuntimeError('failed')"
    ),
    "and at once again": f"try: exec({PRESS!r})\nfinally: exec({PRESS!r})",
    "and again later": (
        f"import time\ntry: exec({PRESS!r})\nfinally: time.sleep(1); {PRESS}; {WAIT}"
    ),
}


@pytest.mark.parametrize("moment", MOMENTS)
def test_one_line(tmp_path, moment):
    (tmp_path / "slow.py").write_text(f"{PRESS}\nis_whole = True\nprint('imported')")
    script = f"""
import signal, sys
from torchdrop.cli import app, main
signal.signal(signal.SIGINT, signal.default_int_handler)
app.app.command("wait")(lambda: exec({MOMENTS[moment]!r}))
sys.argv[1:] = ["wait"]
sys.exit(main())
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")
    assert done.stdout == "imported\n" * ("import" in moment)
