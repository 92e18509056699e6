import pytest

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]


def test_ansible_lint_is_clean(box):
    lint = "cp -rL /src/ansible /root/lint; cd /root/lint; PATH=/opt/ansible/bin:$PATH"
    box.run("sh", "-ec", f"{lint}; ansible-lint --offline --strict --profile production")
