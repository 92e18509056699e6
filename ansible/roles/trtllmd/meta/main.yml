---
galaxy_info:
  author: The trtllmd authors
  description: Install and configure trtllmd without restarting the servers that it runs
  license: Apache-2.0
  min_ansible_version: "2.15"
  platforms:
    - name: Debian
      versions: [bookworm]
dependencies: []
