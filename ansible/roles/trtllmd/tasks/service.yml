---
# The unit is never restarted: that would stop every server.
- name: Read the unit's state
  ansible.builtin.command: # noqa: command-instead-of-module (the module would log Environment=)
    argv: [systemctl, show, trtllmd, "--property=LoadState,ActiveState,NeedDaemonReload"]
  register: __trtllmd_unit
  changed_when: false
  check_mode: false

- name: Refuse to wait for a unit that is going down
  ansible.builtin.fail:
    msg: trtllmd is stopping, or its watchdog has fired. See `systemctl status trtllmd`.
  when: "'ActiveState=deactivating' in __trtllmd_unit.stdout_lines"

- name: Enable and start the service
  ansible.builtin.systemd_service:
    name: trtllmd
    enabled: true
    state: started
    daemon_reload: "{{ 'NeedDaemonReload=yes' in __trtllmd_unit.stdout_lines and not ansible_check_mode }}"
  when: not ansible_check_mode or 'LoadState=loaded' in __trtllmd_unit.stdout_lines

- name: Move the running daemon to the new code
  ansible.builtin.command:
    argv: "{{ __trtllmd_ctl + ['upgrade'] }}"
  changed_when: true
  when: __trtllmd_code.rc != 0 and __trtllmd_was_running

- name: Record the code as being in effect
  ansible.builtin.shell: |
    echo {{ __trtllmd_source_id | quote }} >{{ __trtllmd_venv }}/source-id && rm -rf {{ __trtllmd_venv }}.old
  changed_when: true
  when: __trtllmd_code.rc != 0

- name: Ask what a reload would change
  ansible.builtin.command:
    argv: "{{ __trtllmd_ctl + ['reload', '--dry-run', '--json'] }}"
  register: __trtllmd_preview
  changed_when: false
  when: __trtllmd_was_running and __trtllmd_compared is not changed

- name: Ask whether the daemon has refused a config
  ansible.builtin.uri:
    url: http://localhost/metrics
    unix_socket: "{{ __trtllmd_socket }}"
    use_proxy: false
    return_content: true
  register: __trtllmd_metrics
  when: __trtllmd_preview is not skipped

- name: Ask whether a change is under way, or has failed
  ansible.builtin.command:
    argv: "{{ __trtllmd_ctl + ['status', '--json'] }}"
  register: __trtllmd_status
  changed_when: false
  failed_when: "'\"daemon\":' not in __trtllmd_status.stdout"
  when: __trtllmd_preview is not skipped and not ansible_check_mode

# With nothing to change, it still waits for an earlier change, and ends a complaint that is outdated.
- name: Reload, and wait for the slots that change
  vars:
    __trtllmd_pending: "{{ __trtllmd_preview.stdout | from_json }}"
    __trtllmd_daemon: "{{ (__trtllmd_status.stdout | from_json).daemon }}"
  ansible.builtin.command:
    argv: "{{ __trtllmd_ctl + ['reload'] }}"
  register: __trtllmd_reloaded
  changed_when: true
  when:
    - __trtllmd_was_running and not ansible_check_mode
    - >-
      __trtllmd_compared is changed or __trtllmd_pending.node | length > 0
      or __trtllmd_pending.changes | rejectattr('kind', 'eq', 'untouched') | list | length > 0
      or __trtllmd_metrics.content is search('(?m)^trtllmd_config_refused 1')
      or __trtllmd_daemon.changing | length > 0 or __trtllmd_daemon.unapplied | length > 0
