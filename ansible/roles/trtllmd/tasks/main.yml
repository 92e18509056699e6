---
- name: Bring trtllmd to the state {{ trtllmd_state }}
  ansible.builtin.include_tasks: "{{ trtllmd_state }}.yml"
