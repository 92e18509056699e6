"""`trtllmd import`: slots on stdout, and on stderr what could not be translated."""

import argparse
import sys

from trtllmd.config.files import decode, read_text, refusal
from trtllmd.config.limits import MAX_BYTES
from trtllmd.importer.script import LAUNCHER
from trtllmd.importer.translate import translate


def run(args: argparse.Namespace) -> int:
    if args.script == "-":
        source = "<stdin>"
        text = decode(sys.stdin.buffer.read(MAX_BYTES + 1), source)
    else:
        source = args.script
        text = read_text(source, pipes=True)
    translation = translate(text, source)
    sys.stdout.buffer.write(translation.toml.encode())  # TOML is UTF-8 in any locale
    sys.stdout.flush()
    for note in translation.notes:
        print(note, file=sys.stderr)
    if not translation.launches:
        raise refusal(source, f"no line runs {LAUNCHER}. Name the script that starts the servers.")
    return 0 if translation.complete else 1
