---
# There are no handlers. Each step compares what runs with what is wanted, so a run that was
# interrupted is completed by the next.
- name: Refuse a misspelt variable, as its default would remove what it was to set
  ansible.builtin.assert:
    that: __trtllmd_unknown | length == 0
    fail_msg: The role has no variable {{ __trtllmd_unknown | join(', ') }}. It has {{ __trtllmd_known | join(', ') }}.
    quiet: true

- name: Refuse a host that the slots have not reached, as it would lose them all
  ansible.builtin.assert:
    that: trtllmd_slots | default(none) is mapping
    fail_msg: trtllmd_slots is not set for this host. Check the inventory, or set it to {} to run none.
    quiet: true

- name: Check the variables
  ansible.builtin.assert:
    that:
      - (trtllmd_wheel | length > 0) != (trtllmd_git_url | length > 0)
      # Rendered here, where no_log does not hide the error.
      - __trtllmd_config_text | length > 0
    fail_msg: Set either trtllmd_wheel or trtllmd_git_url.
    quiet: true

- name: Prepare the host
  ansible.builtin.import_tasks: host.yml

- name: Change the code and the config
  block:
    - name: Install the code
      ansible.builtin.import_tasks: code.yml

    - name: Write the config
      ansible.builtin.import_tasks: config.yml

    - name: Put both into effect
      ansible.builtin.import_tasks: service.yml
  rescue:
    - name: Go back to what ran before
      ansible.builtin.import_tasks: undo.yml
  always:
    - name: Remove the backups, which may hold revoked keys
      ansible.builtin.import_tasks: no_backups.yml

# By now the daemon has listed its clients' ports, so the rule never closes one of them.
- name: Set up or remove the firewall
  ansible.builtin.include_tasks: "{{ 'firewall' if trtllmd_firewall | bool else 'no_firewall' }}.yml"

- name: Wait until the slots are ready
  ansible.builtin.command:
    argv: "{{ __trtllmd_ctl + ['wait', '--all', '--timeout', trtllmd_wait_timeout | string] }}"
  changed_when: false
  when: trtllmd_wait | bool

# After a boot, or a run that was cut off, a slot may be ready on its last good version.
- name: Ask which versions run
  ansible.builtin.command:
    argv: "{{ __trtllmd_ctl + ['status', '--json'] }}"
  register: __trtllmd_outcome
  changed_when: false
  failed_when: "'\"daemon\":' not in __trtllmd_outcome.stdout"
  when: not ansible_check_mode

- name: Refuse to pass while the inventory's version of a slot has failed
  vars:
    __trtllmd_unapplied: "{{ (__trtllmd_outcome.stdout | from_json).daemon.unapplied }}"
  ansible.builtin.fail:
    msg: "{{ __trtllmd_unapplied.items() | map('join', ': ') | join('\n') }}"
  when: not ansible_check_mode and __trtllmd_unapplied | length > 0
