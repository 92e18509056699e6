---
argument_specs:
  main:
    short_description: Install, configure, upgrade or remove trtllmd
    description:
      - Needs root, and systemd on the host.
      - Restarts only the slots whose config changed, and never the service.
    options:
      trtllmd_state:
        description: C(absent) drains every slot, then removes the service and the program.
        type: str
        choices: [present, absent]
        default: present
      trtllmd_purge:
        description: With C(absent), also remove the config, state, logs and user.
        type: bool
        default: false
      trtllmd_wheel:
        description: A wheel on the controller. Give this or O(trtllmd_git_url).
        type: str
        default: ""
      trtllmd_git_url:
        description: A repository that the host can clone.
        type: str
        default: ""
      trtllmd_git_version:
        description: Its branch, tag or commit.
        type: str
        default: HEAD
      trtllmd_python:
        description: The Python, 3.10 or later, that makes the venv at the first install.
        type: str
        default: python3
      trtllmd_pip_args:
        description: Further arguments for C(pip install), such as an index.
        type: list
        elements: str
        default: []
      trtllmd_node:
        description: The config's C([node]) table.
        type: dict
        default: {}
      trtllmd_gateway:
        description: The config's C([gateway]) table. If it is empty, there is no gateway.
        type: dict
        default: {}
      trtllmd_defaults:
        description: The config's C([defaults]) table.
        type: dict
        default: {}
      trtllmd_slots:
        description: The config's slots, by name. It must be set, if only to C({}).
        type: dict
      trtllmd_files:
        description: >-
          Files to put beside the config, as name and text, such as the gateway's keys, its certificate
          or an C(env_file). Only the service's group can read them, and the role never prints them.
          A file that you drop from here stays on the node, because a rollback may need it.
        type: dict
        default: {}
      trtllmd_operators:
        description: Users to add to the group that may use trtllmctl. They must exist.
        type: list
        elements: str
        default: []
      trtllmd_engine_group:
        description: A group that may use the container engine, such as C(docker). That is as good as root.
        type: str
        default: ""
      trtllmd_unit_settings:
        description: >-
          Lines for the unit's C([Service]) section. They apply from its next start, and are refused
          if it could not start with them, or would ignore one. That trial looks for your commands, but does not run them.
        type: list
        elements: str
        default: []
      trtllmd_firewall:
        description: Whether other hosts are kept from the ports that mpirun and PyTorch open.
        type: bool
        default: true
      trtllmd_wait:
        description: Whether to end by waiting until every slot that should run is ready.
        type: bool
        default: true
      trtllmd_wait_timeout:
        description: How long that wait may take.
        type: str
        default: 30m
