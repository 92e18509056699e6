"""Fails if trtllmd.service would not start with new settings, or ignore one. It is left running.

The trial is a file in /run that holds the unit and all its drop-ins, since systemd-run takes only
some settings, and no specifiers. A new name needs no daemon-reload, which may cost containers
their GPUs.
"""

import json
import os
import re
import secrets
import shlex
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ansible.module_utils.basic import AnsibleModule

DOCUMENTATION = """
module: trtllmd_try_settings
short_description: Try settings for trtllmd.service in a unit that runs none of its commands
description: [Changes nothing that lasts.]
author: The trtllmd authors
options:
  text: {description: The text of the drop-in., type: str, required: true}
  drop_in: {description: The file that is to hold it., type: path, required: true}
  python: {description: The Python that the service runs on., type: path, required: true}
  config: {description: The config. It need not exist yet., type: path, required: true}
"""
EXAMPLES = RETURN = ""

UNITS = ("/usr/lib", "/usr/local/lib", "/run", "/etc")  # A later folder's file wins.
NAMES = {"%n": "trtllmd.service"} | dict.fromkeys(("%N", "%p", "%P", "%j", "%J"), "trtllmd")
FOLDERS = {
    "RuntimeDirectory": "/run",
    "StateDirectory": "/var/lib",
    "CacheDirectory": "/var/cache",
    "LogsDirectory": "/var/log",
    "ConfigurationDirectory": "/etc",
}
STARTS = ("ExecCondition", "ExecStartPre", "ExecStart", "ExecStartPost")
# These would act on the running service or the host: a unit that stops deletes its PIDFile.
LEFT_OUT = r"Exec(Reload|Stop)\w*|Restart\w*|PIDFile|BusName|Sockets|\w+Action|TTY\w+|Utmp\w+"
LAST_WORD = """
Type=exec
RemainAfterExit=no
RemoveIPC=no
RuntimeDirectoryPreserve=yes
WatchdogSec=0
TimeoutSec=60
RuntimeMaxSec=60
"""
# This stands in for each command, and looks for its program where systemd would.
FIND = (
    "import shutil, sys; "
    "path = '/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin'; "
    "shutil.which(sys.argv[1], path=path) or sys.exit('Failed to find ' + sys.argv[1])"
)


class Outcome(NamedTuple):
    obstacle: "str | None"  # This says why the unit did not start.
    ignored: list  # systemd could make nothing of these settings.


def settings_of(text):
    """Returns the keys and values of a unit file's [Service] section."""
    text = re.sub(r"(?m)^\s*[#;].*\n?", "", text).replace("\\\n", " ")
    section, found = "", []
    for line in map(str.strip, text.splitlines()):
        key, equals, value = line.partition("=")
        if line.startswith("["):
            section = line
        elif equals and section == "[Service]":
            found.append((key.strip(), value.strip()))
    return found


def neighbours(drop_in):
    """Returns the settings of the other drop-ins that come before this one, and of those after."""
    files = {
        file.name: file
        for root in UNITS
        for file in Path(root, "systemd/system", drop_in.parent.name).glob("*.conf")
        if file.exists()
    }
    before, after = [], []
    for name in sorted(files.keys() - {drop_in.name}):
        side = before if name < drop_in.name else after
        side += settings_of(files[name].read_text(errors="replace"))
    return before, after


def words_of(value):
    try:
        return shlex.split(value)
    except ValueError:  # systemd ignores such a line.
        return []


def harmless(settings, python, config):
    """Returns each line of the trial's unit with its setting, and the folders that it will make."""
    lines, folders = [("[Service]", None)], []
    for key, written in settings:
        value = re.sub("%.", lambda found: NAMES.get(found[0], found[0]), written)
        if re.fullmatch(LEFT_OUT, key) or (config in value and not os.path.exists(config)):
            continue
        if key in STARTS and value:
            prefix, program = re.match(r"([-@:+!|]*)(.*)", (words_of(value) or [""])[0]).groups()
            if "-" in prefix and key != "ExecStart":  # It is allowed to fail.
                continue
            value = f'{re.sub("[@|]", "", prefix)}{python} -c "{FIND}" "{program}"'
        elif key in FOLDERS and value:
            # systemd would give a folder that is in use another owner or mode.
            names = [word.partition(":")[0] for word in words_of(value)]
            new = [name for name in names if not Path(FOLDERS[key], name).exists()]
            if not new:
                continue
            folders += [Path(FOLDERS[key], name) for name in new]
            value = shlex.join(new)
        elif key in ("StandardOutput", "StandardError"):
            value = re.sub("^(file|truncate):", "append:", value)
        lines.append((f"{key}={value}", (key, written)))
    return lines, folders


def trial(module, settings):
    """Starts a unit that has these settings, and returns the outcome."""
    lines, folders = harmless(settings, module.params["python"], module.params["config"])
    unit = Path(f"/run/systemd/system/trtllmd_trial_{secrets.token_hex(4)}.service")
    try:
        unit.touch(mode=0o600)
        unit.write_text("\n".join(line for line, _ in lines) + LAST_WORD)
        status, _, said = module.run_command(["systemctl", "start", "--wait", unit.name])
        module.run_command(["journalctl", "--sync"])
        matches = [f"UNIT={unit.name}", "+", f"_SYSTEMD_UNIT={unit.name}"]
        _, log, _ = module.run_command(["journalctl", "--quiet", "--output=json", *matches])
    finally:
        module.run_command(["systemctl", "stop", unit.name])
        module.run_command(["systemctl", "reset-failed", unit.name])
        unit.unlink(missing_ok=True)
        for folder in reversed(folders):
            with suppress(OSError):
                folder.rmdir()
    entries = [json.loads(line) for line in log.splitlines()]
    why = obstacle(entries, said).replace(unit.name, "trtllmd.service") if status else None
    ignored = ignored_lines(entries, unit)
    return Outcome(why, [one for number, (_, one) in enumerate(lines, 1) if number in ignored])


def ignored_lines(entries, unit):
    """Returns the numbers of the lines whose key or value systemd did not understand."""
    return {
        int(entry["CONFIG_LINE"])
        for entry in entries
        if entry.get("CONFIG_FILE") == str(unit) and "ignoring" in str(entry["MESSAGE"]).lower()
    }


def obstacle(entries, said):
    """Returns why a unit did not start, from its journal or else from what systemctl said."""
    log = "\n".join(str(entry["MESSAGE"]) for entry in entries)
    # No other lines are repeated, as systemd quotes a setting that it ignores, secret or not.
    telling = (
        r"(?m)^(?:\S+service: )?(Failed to (?!start|parse|resolve).*|.*Refusing.*|.*status=\d.*)"
    )
    found = re.findall(telling, log) or said.splitlines()[:1]
    why = "; ".join(dict.fromkeys(line.rstrip(".") for line in found))
    return why.replace("/run/systemd/unit-root", "")


def shown(setting):
    """Returns the setting as a message may quote it, without a value that could hold a secret."""
    key, value = setting
    may_be_secret = re.match("Env|Set|Exec", key, re.IGNORECASE) or "=" in value
    return f"`{key}={'...' if may_be_secret and key != 'EnvironmentFile' else value}`"


def main():
    options = {name: {"type": "path", "required": True} for name in ("drop_in", "python", "config")}
    module = AnsibleModule(options | {"text": {"type": "str", "required": True, "no_log": True}})
    drop_in = Path(module.params["drop_in"])
    shipped = settings_of(drop_in.parent.with_suffix("").read_text())
    before, after = neighbours(drop_in)
    ours = settings_of(module.params["text"])

    def with_first(count):
        return trial(module, shipped + before + ours[:count] + after)

    why, ignored = with_first(len(ours))
    if ignored := [setting for setting in ours if setting in ignored]:
        module.fail_json(
            msg=f"This host's systemd would ignore {', '.join(map(shown, ignored))}, as it knows "
            "no such key or value. Correct that in trtllmd_unit_settings. "
            "The unit keeps its old settings."
        )
    if why is None:
        module.exit_json(changed=False)
    is_prepared = any(
        key == "ExecStartPre" and re.match("[-@:]*[+!]", value)
        for key, value in before + ours + after
    )
    if is_prepared and re.search("/(NAMESPACE|CHDIR)", why):
        module.warn(f"trtllmd will start only if your ExecStartPre= mends this: {why}.")
        module.exit_json(changed=False)

    # A line may mend an earlier one, so the culprit is the one after the longest part that starts.
    for count in reversed(range(len(ours))):
        if ours[count - 1 : count] == [("ExecStart", "")]:  # This goes with the next line.
            continue
        if (earlier := with_first(count).obstacle) is None:
            module.fail_json(
                msg=f"trtllmd could not start with {shown(ours[count])}: {why}. Correct that in "
                "trtllmd_unit_settings or trtllmd_engine_group, or first make what it names. "
                "The unit keeps its old settings."
            )
        why = earlier
    module.fail_json(
        msg=f"trtllmd could not start, even without trtllmd_unit_settings: {why}. "
        "See `systemctl cat trtllmd`. The unit keeps its old settings."
    )


if __name__ == "__main__":
    main()
