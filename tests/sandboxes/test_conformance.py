"""Our sandboxes, by the tests that the package ships for anyone's."""

import pytest

from pytest_kbench.conformance import SandboxConformance
from pytest_kbench.records.sandbox import SandboxSpec
from tests.support.sandboxing import nap, provider_of, running, sh


@pytest.fixture(scope="module", params=["local", "bwrap", pytest.param("podman", marks=pytest.mark.slow)])
def provider(request):
    with provider_of(request.param, request) as provider:
        provider.check()
        yield provider


class TestOurSandboxes(SandboxConformance):
    pass


@pytest.mark.slow
def test_an_agents_timeout_can_spare_its_services(provider):
    forms = "setsid {} &", "({} &)", "nohup {} &", "{} &", "{} </dev/null >log | cat & {}"
    services, foreground = [nap() for _ in forms], nap()
    script = "\n".join(
        form.format(service, foreground) for form, service in zip(forms, services, strict=True)
    )
    with provider.start(SandboxSpec(keeps_services=True)) as sandbox:
        assert sh(sandbox, f"{script} | cat", 2, phase="agent").timed_out
        spared = 0 if provider.isolation == "none" else 1
        assert [running(one) for one in (*services, foreground)] == [spared] * len(services) + [0]


def test_the_shipped_tests_fail_a_provider_that_breaks_a_promise(project):
    project.write(
        "test_mine.py",
        """
        import contextlib
        import pytest
        from pytest_kbench import Settings
        from pytest_kbench.conformance import SandboxConformance
        from pytest_kbench.sandboxes.local import Local

        class Forgetful(Local):
            @contextlib.contextmanager
            def start(self, spec):
                with super().start(spec) as sandbox:
                    sandbox.get = lambda *args, **options: []
                    yield sandbox

        @pytest.fixture(scope="module")
        def provider():
            return Forgetful(Settings())

        class TestMine(SandboxConformance):
            pass
        """,
    )
    done = project.pytest("-k", "layout or put_and_get")
    assert "1 failed, 1 passed" in done.out and "FAILED test_mine.py::TestMine::test_put_and_get" in done.out
