---
__trtllmd_prefix: /opt/trtllmd
__trtllmd_venv: "{{ __trtllmd_prefix }}/venv"
__trtllmd_socket: /run/trtllmd/control.sock
# By its full path: sudo's PATH may lack /usr/local/bin.
__trtllmd_ctl: ["{{ __trtllmd_venv }}/bin/trtllmctl", "--socket={{ __trtllmd_socket }}"]
__trtllmd_config: /etc/trtllmd/trtllmd.toml
__trtllmd_config_text: >-
  {{ {'node': trtllmd_node, 'gateway': trtllmd_gateway or none, 'defaults': trtllmd_defaults, 'slots': trtllmd_slots}
     | trtllmd_toml }}

__trtllmd_known: >-
  {{ (lookup('file', role_path ~ '/meta/argument_specs.yml') | from_yaml).argument_specs.main.options | list }}
__trtllmd_unknown: "{{ query('varnames', '^trtllmd_') | difference(__trtllmd_known) }}"

# Each file that this run has replaced, and where its old text is.
__trtllmd_replaced_files: >-
  {{ __trtllmd_written.results | default([]) | selectattr('backup_file', 'defined')
     | items2dict(key_name='dest', value_name='backup_file') }}

__trtllmd_file_paths: >-
  {{ trtllmd_files | map('regex_replace', '^', __trtllmd_config | dirname ~ '/') | map('normpath') | list }}
# The copy module names a backup FILE.PID.DATE@TIME~.
__trtllmd_backup_pattern: >-
  ({{ __trtllmd_file_paths | map('regex_escape') | join('|') }})[.][0-9]+[.][0-9-]{10}@[0-9:]{8}~$

# A failed run does not put this file back, as that would let in a key that was revoked.
__trtllmd_keys: "{{ (__trtllmd_config | dirname, trtllmd_gateway.keys_file | default('') | string) | path_join | normpath }}"
# Nor this one, as the old certificate may be about to expire.
__trtllmd_certificate: >-
  {{ (__trtllmd_config | dirname, trtllmd_gateway.certificate | default('') | string) | path_join | normpath }}
__trtllmd_renewed_files: "{{ [__trtllmd_keys, __trtllmd_certificate] | select('in', __trtllmd_replaced_files) | list }}"
__trtllmd_refused_files: "{{ __trtllmd_refused.results | default([]) | select('changed') | map(attribute='item') | list }}"

__trtllmd_unit_settings: >-
  {{ (['SupplementaryGroups=' ~ trtllmd_engine_group] if trtllmd_engine_group else []) + trtllmd_unit_settings }}
__trtllmd_drop_in: /etc/systemd/system/trtllmd.service.d/ansible.conf
__trtllmd_drop_in_text: "[Service]\n{{ __trtllmd_unit_settings | join('\n') }}\n"

__trtllmd_needs_haproxy: >-
  {{ not trtllmd_node.haproxy | default('') and
     (trtllmd_gateway | length > 0 or
      trtllmd_slots.values() | map(attribute='front', default=false) | select | list | length > 0) }}

__trtllmd_firewall_files:
  - /usr/local/sbin/trtllmd-firewall
  - /etc/systemd/system/trtllmd-firewall.service
  - /etc/systemd/system/trtllmd-firewall-update.service
  - /etc/systemd/system/trtllmd-firewall.path

__trtllmd_source_id: "{{ __trtllmd_wheel.checksum | default(__trtllmd_git.after) | default('unknown') }}"
__trtllmd_source_is_secret: "{{ ([trtllmd_git_url] + trtllmd_pip_args) | join(' ') is search('://[^/ ]*@') }}"

# What decides the files, GPUs and stored assignments that the service sees.
# Not RuntimeDirectory=, which would remove the running daemon's folder when the check ends.
__trtllmd_view:
  - User=trtllmd
  - PrivateTmp=yes
  - ProtectHome=read-only
  - Environment=RUNTIME_DIRECTORY=/run/trtllmd STATE_DIRECTORY=/var/lib/trtllmd LOGS_DIRECTORY=/var/log/trtllmd
  - Environment=CACHE_DIRECTORY=/var/cache/trtllmd
__trtllmd_view_keys: (Environment(File)?|SupplementaryGroups|Bind(ReadOnly)?Paths|PrivateTmp|ProtectHome)=

__trtllmd_was_running: "{{ __trtllmd_unit.stdout is search('ActiveState=(active|reloading)') }}"
