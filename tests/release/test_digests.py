"""A running launch is stored with digests of the probes that it has passed.

If a digest changed, an upgrade would leave those probes untrusted until they pass again.
The values here are those that the release computes.
"""

from trtllmd.config.settings import HealthSettings
from trtllmd.plan.probe_terms import digest_of, probe_terms
from trtllmd.runtimes.spec import InferenceProbe


def test_a_probe_has_the_digest_that_the_release_stored():
    fallback = InferenceProbe("/other", None, None, True)
    probe = InferenceProbe("/infer", "{}", "forty-two", True, fallback)
    assert digest_of(probe) == "caecbeb2e3f04505"


def test_the_settings_of_probes_have_the_digests_that_the_release_stored():
    assert probe_terms("liveness", HealthSettings()) == "82be9e2142d9c4d5"
    assert probe_terms("inference", HealthSettings()) == "c093f1063c5a37ba"
