---
# meta/argument_specs.yml describes each of these.
trtllmd_state: present
trtllmd_purge: false

trtllmd_wheel: ""
trtllmd_git_url: ""
trtllmd_git_version: HEAD
trtllmd_python: python3
trtllmd_pip_args: []

trtllmd_node: {}
trtllmd_gateway: {}
trtllmd_defaults: {}
trtllmd_files: {}

trtllmd_operators: []
trtllmd_engine_group: ""
trtllmd_unit_settings: []
trtllmd_firewall: true
trtllmd_wait: true
trtllmd_wait_timeout: 30m
