"""`trtllmd schema`: the config's JSON schema, for editors."""

import argparse
import json

from trtllmd.config.schema import config_schema


def run(args: argparse.Namespace) -> int:
    print(json.dumps(config_schema(), indent=2))
    return 0
