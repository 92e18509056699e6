---
# The code is known by the wheel's checksum or the commit, as a version number may stay the same.
- name: Copy the wheel
  ansible.builtin.copy:
    src: "{{ trtllmd_wheel }}"
    dest: "{{ __trtllmd_prefix }}/wheels/"
    mode: "0644"
  register: __trtllmd_wheel
  when: trtllmd_wheel | length > 0

- name: Fetch the repository
  ansible.builtin.git:
    repo: "{{ trtllmd_git_url }}"
    version: "{{ trtllmd_git_version }}"
    dest: "{{ __trtllmd_prefix }}/git"
    force: true
    umask: "0077" # its config holds the URL
  register: __trtllmd_git
  no_log: "{{ __trtllmd_source_is_secret }}"
  when: trtllmd_git_url | length > 0 and not (ansible_check_mode and 'git' in __trtllmd_missing.stdout_lines)

- name: Compare it with the code in effect
  ansible.builtin.command:
    argv: [grep, --quiet, --line-regexp, "{{ __trtllmd_source_id }}", "{{ __trtllmd_venv }}/source-id"]
  register: __trtllmd_code
  changed_when: __trtllmd_code.rc != 0
  failed_when: false
  check_mode: false

- name: Install it in the venv, and keep the old one
  vars:
    __trtllmd_pip: "{{ __trtllmd_venv }}/bin/pip install --quiet {{ trtllmd_pip_args | map('quote') | join(' ') }}"
    __trtllmd_requirement: >-
      {{ __trtllmd_prefix ~ '/wheels/' ~ trtllmd_wheel | basename if trtllmd_wheel
         else 'git+file://' ~ __trtllmd_prefix ~ '/git@' ~ __trtllmd_source_id }}
  ansible.builtin.shell: |
    set -e
    umask 022
    cd {{ __trtllmd_prefix }}
    if [ -e venv/source-id ]; then
      rm -rf venv.old
      cp -a venv venv.old
      rm venv/source-id
    fi
    [ -x venv/bin/pip ] || {{ trtllmd_python | quote }} -m venv {{ __trtllmd_venv }}
    # The first brings the dependencies, but leaves an equal version of trtllmd in place.
    {{ __trtllmd_pip }} {{ __trtllmd_requirement | quote }}
    {{ __trtllmd_pip }} --force-reinstall --no-deps {{ __trtllmd_requirement | quote }}
  changed_when: true
  no_log: "{{ __trtllmd_source_is_secret }}"
  when: __trtllmd_code.rc != 0

- name: Link the commands
  ansible.builtin.file:
    src: "{{ __trtllmd_venv }}/bin/{{ item }}"
    dest: /usr/local/bin/{{ item }}
    state: link
    force: true
    follow: false
  loop: [trtllmd, trtllmctl]
