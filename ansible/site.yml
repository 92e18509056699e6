---
# ansible-playbook -i ansible/inventory.example.yml ansible/site.yml
- name: Roll trtllmd through the fleet
  hosts: gpu_nodes
  become: true
  gather_facts: false
  # One canary, then a quarter at a time. A batch is done when its slots are ready.
  serial: [1, 25%]
  max_fail_percentage: 0
  roles:
    - role: trtllmd
