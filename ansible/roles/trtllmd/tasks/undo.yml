---
- name: Put the old code and config back
  ansible.builtin.shell: |
    set -e
    rm -f {{ __trtllmd_config }}.new
    if [ -d {{ __trtllmd_venv }}.old ] && [ ! -e {{ __trtllmd_venv }}/source-id ]; then
      rm -rf {{ __trtllmd_venv }}
      mv {{ __trtllmd_venv }}.old {{ __trtllmd_venv }}
      echo code
    fi
    if {{ __trtllmd_replaced | default({}) is changed | lower }} && [ -e {{ __trtllmd_config }}.old ]; then
      mv {{ __trtllmd_config }}.old {{ __trtllmd_config }}
      echo config
    fi
  register: __trtllmd_restored
  changed_when: __trtllmd_restored.stdout | length > 0

- name: Reload the old config
  ansible.builtin.command:
    argv: "{{ __trtllmd_ctl + ['reload'] }}"
  changed_when: true
  when: __trtllmd_reloaded | default({}) is failed and 'config' in __trtllmd_restored.stdout_lines | default([])

- name: Report the failure
  ansible.builtin.fail:
    msg: >-
      "{{ ansible_failed_task.name }}" failed, as shown above.
      Put back: {{ __trtllmd_restored.stdout_lines | default([]) | join(' and ') or 'nothing' }}.
