"""How trials reach their models."""

import contextlib
import dataclasses
import functools
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_kbench.gateway import AGENT
from pytest_kbench.gateway.blame import AgentTime, Traffic, settled
from pytest_kbench.gateway.rate_limit import RateLimit
from pytest_kbench.gateway.routes import (
    Routes,
    check_requirements,
    gateway_enabled,
    longest_wait_s,
    refuse_damaged_cache,
    secrets_of,
)
from pytest_kbench.providers.access import Upstream, UpstreamAccess
from pytest_kbench.providers.prices import Prices
from pytest_kbench.records.errors import NotStarted, TrialError, UsageError
from pytest_kbench.records.harness import Context, HarnessInfo, ModelAccess
from pytest_kbench.records.outcome import Outcome, TraceEvent
from pytest_kbench.records.sandbox import Isolation, Sandbox
from pytest_kbench.records.settings import Settings
from pytest_kbench.system.files import folder_name
from pytest_kbench.system.secrets import Redactor

if TYPE_CHECKING:
    from pytest_kbench.gateway.calls import ModelCall
    from pytest_kbench.gateway.replay.player import Replayer
    from pytest_kbench.gateway.replay.recording import RecordingFile, RecordingWriter
    from pytest_kbench.gateway.server import Gateway, Meter

GRACE_S = 3.0
"""For an agent that the gateway has refused to end by itself, and leave its logs whole."""
_ANY_FUNCTION = HarnessInfo(name="function", on_host=True)
_NO_KEY = "sk-kbench-no-network"


class TrialModels:
    """One trial's way to its models. The gateway loads and starts only once the trial has a use for it."""

    def __init__(
        self,
        context: Context,
        harness: HarnessInfo,
        find_routes: Callable[[HarnessInfo, str | None], Routes],
        gateway: Callable[[], "Gateway"],
        spend: Callable[[float | None], None],
        recording: Path | None,
        session: Path,
    ) -> None:
        self._context = context
        self._settings = context.settings
        self._harness = harness
        self._find_routes = find_routes
        self._gateway = gateway
        self._spend = spend
        self._recording = recording
        self._session = session
        self._times: list[AgentTime] = []
        self._traced = False
        self._finished = True
        """No task or step of the agent's has ended in a crash or a timeout."""
        self._meter: Meter | None = None
        self._guards = contextlib.ExitStack()
        self._at_work = contextlib.ExitStack()
        """Undone when a task or step ends."""
        self._file: RecordingFile | None = None
        self._recorder: RecordingWriter | None = None
        self._replayer: Replayer | None = None
        self._rejected: dict[str, float] = {}
        """By helper: since when its replies were of no use."""
        self._redactor = Redactor()
        self._lock = threading.Lock()
        self._agent_sandbox: Sandbox | None = None
        """Set only while the agent is at work, so that a grader is never killed."""
        self._killer: threading.Timer | None = None
        self._unsettled = False
        """The agent was sent to work, and has not come back with an outcome."""
        self._told = False
        """The trial's outcome already says why it did not run to its end."""

    def env(self) -> dict[str, str]:
        """The variables that point an agent in `context.sandbox` at its provider."""
        if not self._routes.upstreams or self._without_gateway():
            return {}
        if self._settings.network == "none":
            return self._routes.overrides(None, _NO_KEY)
        origin = self._origin()
        if self._harness.on_host:
            from pytest_kbench.gateway.rerouting import Rerouting

            rerouting = Rerouting(self._routes, origin, self._token, self._context.flag)
            self._at_work.enter_context(rerouting.in_force())
        return self._routes.overrides(origin, self._token)

    def access(self, *, from_host: bool) -> ModelAccess | None:
        routes = self._routes
        upstream = routes.upstreams.get(routes.provider)
        if upstream is None or routes.model is None or (self._settings.network == "none" and not from_host):
            return None
        if from_host and gateway_enabled(self._settings):
            token, self._unsettled = self._token, True
            self._note_folders()
            return _through(self._gateway().url, token, upstream, routes.model)
        if not self._without_gateway():
            return _through(self._origin(), self._token, upstream, routes.model)
        asked_for = upstream.api_key in ("", *self._settings.env.values())
        return (
            upstream.direct(routes.model)
            if from_host or asked_for or self._context.isolation == "none"
            else None
        )

    def helper(self, role: str, model: str) -> ModelAccess:
        try:
            upstream, name = self._routes.helper(model)
        except UsageError as error:
            raise TrialError(f"the {role}: {error}", status="provider_error", kind="missing_key") from None
        self._keep_secret(upstream)
        if not gateway_enabled(self._settings):
            return upstream.direct(name)
        token = self._admit(f"{role} helper" if role == "agent" else role, {upstream.provider.name: upstream})
        is_old = bool(self._settings.replay and self._replayer and self._replayer.revision == 1)
        access = _through(self._gateway().url, token, upstream, name)
        reject = functools.partial(self._rejected.__setitem__, role)
        return dataclasses.replace(access, replays_first_revision=is_old, reject_since=reject)

    @property
    def agent_s(self) -> float:
        return sum(time.own_s for time in self._times)

    @property
    def keeps_offline(self) -> bool:
        """In a replay, an agent that we do not know could reach a model by any road that is open."""
        settings, harness = self._settings, self._harness
        is_unknown = harness.uses_model == "optional" and not harness.on_host
        return bool(
            settings.replay and not settings.network and is_unknown and self._context.isolation != "none"
        )

    def result_fields(self, trace: Sequence[TraceEvent]) -> dict[str, object]:
        calls = [event.extra or {} for event in trace if event.type == "model_call"]
        names = (call.get("requestedModel") or call.get("model") for call in calls)
        cached_usd = [
            call.get("usage", {}).get("costUsd") for call in calls if call.get("cached") and self._replayer
        ]
        divergence = self._replayer and self._replayer.divergence
        return {
            "wait_ms": round(sum(time.waited_s for time in self._times) * 1000) or None,
            "models": dict(Counter(name for name in names if name and isinstance(name, str))) or None,
            "cached_calls": len(cached_usd) or None,
            "cached_cost_usd": sum(filter(None, cached_usd)) or None,
            "divergence": divergence.change if divergence else None,
        }

    def run_agent(self, agent: Callable[[], Outcome], timeout_s: float) -> Outcome:
        """The outcome of one task or step, corrected by what was seen on the wire since the last one."""
        time = AgentTime(timeout_s, longest_wait_s(self._settings))
        self._times.append(time)
        finished_so_far, self._finished = self._finished, False
        try:
            outcome = agent()
        finally:
            time.end()
            self._at_work.close()
        self._finished = finished_so_far and outcome.status == "ok"
        self._spare_sandbox()
        traffic = (
            self._meter.take(None if outcome.status == "ok" else timeout_s) if self._meter else Traffic()
        )
        self._traced |= bool(traffic.events)
        if traffic.ruling and traffic.ruling.kind == "unpriced_model":
            self._told = True
            raise NotStarted(traffic.ruling.message)
        if outcome.status == "timeout" and not traffic.ruling and (ruling := time.was_cut_short()):
            traffic = dataclasses.replace(traffic, ruling=ruling)
            self._context.flag("unverified_excuse", "an agent can bring rate limits on itself")
        never_called = self._meter and not (self._traced or traffic.healthy or outcome.trace)
        crashed = outcome.status == "agent_error" and (outcome.failure_kind or "").startswith("exit_")
        if crashed and never_called and self._harness.uses_model == "always":  # no model has had a say
            outcome = dataclasses.replace(outcome, status="infra_error")
        if outcome.usage and traffic.usage is None:
            outcome = self._with_own_usage(outcome)
        outcome = settled(outcome, traffic, self._context.flag)
        self._unsettled = False
        self._told |= traffic.ruling is not None
        return outcome

    def close(self) -> None:
        """Raises a `TrialError` for a divergence from the recording that no outcome has shown."""
        self._spare_sandbox()
        self._at_work.close()
        self._guards.close()
        if not self._told:
            self._flag_unseen_calls()
        if self._meter is None:
            return
        self._gateway().dismiss(self._meter)
        self._meter.close()
        is_whole = not (self._unsettled or self._meter.provider_failed)
        if self._recorder and is_whole and self._replayer and self._rejected:
            # An error earns another try, which the cache would answer with the same replies.
            for role, since in self._rejected.items():
                self._recorder.forget(role, since)
            self._recorder.save(self._replayer.unreached())
        elif self._recorder and is_whole and self._recording_has_changed():
            self._recorder.save()
        if self._replayer and self._settings.replay and not self._told:
            no_agent = self._harness.uses_model == "never"  # as when stored work is graded again
            leftover = None if self._unsettled or no_agent else self._replayer.leftover()
            self._replayer.divergence = self._replayer.divergence or leftover
            if ruling := self._meter.ruling or (leftover and leftover.ruling):
                raise TrialError(ruling.message, status=ruling.status, kind=ruling.kind)

    @functools.cached_property
    def _routes(self) -> Routes:
        # Not before they are needed: a test may set the variables in its body.
        routes = self._find_routes(self._harness, self._context.model)
        for upstream in routes.upstreams.values():
            self._keep_secret(upstream)
        return routes

    @functools.cached_property
    def _token(self) -> str:
        return self._admit(AGENT, self._routes.upstreams)

    def _without_gateway(self) -> bool:
        return not gateway_enabled(self._settings) or self._context.isolation == "remote"

    def _keep_secret(self, upstream: Upstream) -> None:
        for secret in secrets_of(upstream):
            self._context.files.add_secret(secret)
            self._redactor.add(secret)

    def _origin(self) -> str:
        self._open_meter()
        self._agent_sandbox, self._unsettled = self._context.sandbox, True
        self._note_folders()
        return self._agent_sandbox.reach(self._gateway().port)

    def _admit(self, role: str, upstreams: dict[str, Upstream]) -> str:
        from pytest_kbench.gateway.server import Permission

        whole_api = role == AGENT and self._context.isolation == "none"
        permission = Permission(meter=self._open_meter(), role=role, upstreams=upstreams, whole_api=whole_api)
        token = self._gateway().admit(permission, in_process=role == AGENT and self._harness.on_host)
        self._context.files.add_secret(token)
        self._redactor.add(token)
        return token

    def _open_meter(self) -> "Meter":
        from pytest_kbench.gateway.server import Meter, MeterSetup

        if self._meter is None:
            settings = self._settings
            if self._recording:
                self._open_recording(self._recording)
            setup = MeterSetup(
                provider=self._routes.provider,
                model=self._routes.model,
                fixed_opening=self._harness.uses_model == "always",
                prices=Prices(settings.options),
                capped=bool(settings.max_cost_usd or settings.max_trial_cost_usd),
                trial_cap_usd=settings.max_trial_cost_usd,
                spend=self._spend,
                flag=self._context.flag,
                show_live=self._context.show_live,
                stop_agent=self._stop_agent,
                rate_limit=self._rate_limit,
                agent_time=lambda: self._times[-1] if self._times else None,
                recorder=self._recorder,
                replayer=self._replayer,
            )
            self._meter = Meter(setup)
            if settings.replay and self._harness.on_host:
                from pytest_kbench.gateway.replay.player import forbidden

                self._guards.enter_context(forbidden(self._routes.real_addresses(), self._meter.end))
        return self._meter

    def _open_recording(self, path: Path) -> None:
        from pytest_kbench.gateway.replay.masking import own_patterns
        from pytest_kbench.gateway.replay.player import Replayer
        from pytest_kbench.gateway.replay.recording import RecordingFile, RecordingWriter

        self._redactor.add_environment(self._routes.variables)
        self._file = RecordingFile(path, own_patterns(self._settings.options), self._redactor)
        if not self._settings.record:
            try:
                self._replayer = Replayer(self._file, goes_live=bool(self._settings.cache))
            except UsageError as error:
                raise NotStarted(f"--kbench-cache: {error}") from None
            self._file = dataclasses.replace(self._file, patterns=self._replayer.patterns)
        if not self._settings.replay:
            self._recorder = RecordingWriter(self._file)

    def _rate_limit(self, call: "ModelCall") -> RateLimit:
        return RateLimit(
            self._session, f"{call.upstream.base_url} {call.model}", self._settings.rate_limit_per_s
        )

    def _recording_has_changed(self) -> bool:
        """A cached trial that broke off early must not cost the calls that it did not reach."""
        cache = self._replayer
        return cache is None or bool(cache.live_roles or (self._finished and cache.leftover()))

    def _flag_unseen_calls(self) -> None:
        settings, context = self._settings, self._context
        if not self._times or self._harness.uses_model == "never":
            return
        if (settings.record or settings.cache) and not self._traced and self._finished:
            detail = "the agent made no call through the gateway: any that it makes elsewhere stays live in a replay"
            context.flag("nothing_recorded", detail)
        if not settings.replay:
            return
        is_unisolated = self._harness.on_host or context.isolation == "none"
        if not (is_unisolated or settings.network == "all"):
            return
        keys = self._routes.other_keys(self._routes.variables if is_unisolated else settings.env)
        if not self._traced:
            context.flag(
                "maybe_live", "the recording answered no call, and the agent could reach the network"
            )
        elif keys and self._harness.uses_model == "optional":
            context.flag("maybe_live", f"the agent could reach the network with {', '.join(keys)}")

    def _note_folders(self) -> None:
        """Without isolation the agent sees host paths, which the next run or machine will not share."""
        if self._file and self._context.isolation == "none":
            sandbox = self._context.sandbox
            folders = {
                str(self._settings.root): "<kbench:project>",
                sandbox.path("/").rstrip("/"): "<kbench:sandbox>",
            }
            self._file.folders.update({path: word for path, word in folders.items() if len(path) > 1})

    def _with_own_usage(self, outcome: Outcome) -> Outcome:
        assert outcome.usage
        usage, routes = outcome.usage, self._routes
        cost_usd, prices = usage.cost_usd, Prices(self._settings.options)
        if routes.model and (cost_usd is None or prices.own(routes.provider, routes.model)):
            priced_usd = prices.cost(routes.provider, routes.model, usage, one_call=False)
            cost_usd = cost_usd if priced_usd is None else priced_usd
        self._spend(cost_usd)
        usage = usage.model_copy(update={"cost_usd": cost_usd, "source": usage.source or "harness"})
        return dataclasses.replace(outcome, usage=usage)

    def _stop_agent(self) -> None:
        def kill() -> None:
            with self._lock, contextlib.suppress(TrialError):
                if self._agent_sandbox:
                    self._agent_sandbox.kill_processes()

        with self._lock:
            if self._agent_sandbox and self._killer is None:
                self._killer = threading.Timer(GRACE_S, kill)
                self._killer.daemon = True
                self._killer.start()

    def _spare_sandbox(self) -> None:
        with self._lock:
            if self._killer:
                self._killer.cancel()
            self._agent_sandbox = self._killer = None


def _through(origin: str, token: str, upstream: Upstream, name: str) -> UpstreamAccess:
    provider = upstream.provider
    base_url = provider.base_url(provider.at_gateway(origin, token))
    return UpstreamAccess(
        provider=provider.name, name=name, base_url=base_url, api_key=token, upstream=upstream
    )


_FILE = "logs/spend.txt"


class Ledger:
    """Each run has a file with one amount in dollars to a line. Appends this short do not interleave."""

    def __init__(self, settings: Settings) -> None:
        self._chosen_folder = settings.resume or settings.run_dir
        self._read: dict[Path, int] = {}
        self._total_usd = 0.0
        self.has_gap = False
        """This process has met a cost that it could not count."""

    def add(self, run_dir: Path, cost_usd: float | None) -> None:
        self.has_gap |= cost_usd is None
        if cost_usd and cost_usd > 0:
            (run_dir / _FILE).parent.mkdir(parents=True, exist_ok=True)
            with open(run_dir / _FILE, "ab") as file:
                file.write(b"%.10f\n" % cost_usd)

    def session_of(self, run_dir: Path) -> Path:
        alone = run_dir == self._chosen_folder or run_dir.parent.parts[-2:] == (".kbench", "runs")
        return run_dir if alone else run_dir.parent

    def spent_usd(self, run_dir: Path) -> float:
        """By this run and the others of its session."""
        for path in (
            [run_dir / _FILE] if self.session_of(run_dir) == run_dir else run_dir.parent.glob(f"*/{_FILE}")
        ):
            if os.path.exists(path):
                with open(path, "rb") as file:
                    file.seek(self._read.setdefault(path, 0))
                    lines = file.read().rpartition(b"\n")[0]
                self._read[path] += len(lines)
                self._total_usd += sum(float(line) for line in lines.split() if line.count(b".") == 1)
        return self._total_usd


class Models:
    """One for each process. Making it does no work."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._ledger = Ledger(settings)
        self._gateway: Gateway | None = None
        self.warnings: set[str] = set()
        self._here = Path.cwd()
        self._cache_checked = False
        self._has_standing_clients = False
        self._environment: object = None
        self._routes: dict[tuple[HarnessInfo, str | None], Routes] = {}

    def check(
        self, harness: HarnessInfo, model: str | None, isolation: Isolation, helpers: Sequence[str]
    ) -> None:
        """On the controller, before any trial: a `UsageError` for a bad name or a missing key."""
        if self._settings.cache and not self._cache_checked:
            refuse_damaged_cache(self._settings.cache)
            self._cache_checked = True
        check_requirements(self._settings, harness, model, isolation, helpers)
        self.warnings.update(filter(None, [self._routes_now(harness, model).warning]))

    @contextlib.contextmanager
    def connect(
        self, context: Context, harness: HarnessInfo, run: Iterable[str | None], attempt: int, run_dir: Path
    ) -> Iterator[TrialModels]:
        """Held for the whole trial. Raises `NotStarted` if the run may spend no more."""
        settings = self._settings
        if settings.max_cost_usd and (spent_usd := self._ledger.spent_usd(run_dir)) >= settings.max_cost_usd:
            raise NotStarted(
                f"${spent_usd:.4g} is spent, and --kbench-max-cost is ${settings.max_cost_usd:g}"
            )

        if settings.max_cost_usd and self._ledger.has_gap:
            raise NotStarted("a model's reply had no known cost, so --kbench-max-cost cannot be kept")

        def spend(cost_usd: float | None) -> None:
            if not settings.replay:
                self._ledger.add(run_dir, cost_usd)

        recording = None
        if folder := settings.record or settings.replay or settings.cache:
            name = folder_name(context.instance_id) + (f"+{attempt}" if attempt > 1 else "")
            recording = folder.joinpath(*map(folder_name, filter(None, run)), f"{name}.json")
        with contextlib.closing(
            TrialModels(
                context,
                harness,
                self._routes_now,
                self._started,
                spend,
                recording,
                self._ledger.session_of(run_dir),
            )
        ) as models:
            yield models

    def standing_env(self) -> dict[str, str]:
        """For an agent's module while it is imported: a client made from these serves every later trial."""
        settings = self._settings
        routes = self._routes_now(_ANY_FUNCTION, next(iter(settings.models), None))
        if not (routes.upstreams and gateway_enabled(settings)):
            return dict(settings.env)
        gateway, self._has_standing_clients = self._started(), True
        return {**settings.env, **routes.overrides(gateway.url, gateway.standing_token)}

    @contextlib.contextmanager
    def outside_trials(self) -> Iterator[None]:
        """For an ordinary test: a client that was made from `standing_env` reaches its real provider."""
        if gateway := self._gateway if self._has_standing_clients else None:
            from pytest_kbench.gateway.server import Permission

            live = dataclasses.replace(self._settings, replay=None)
            with contextlib.suppress(UsageError):  # the trials say what is wrong
                routes = Routes(live, _ANY_FUNCTION, next(iter(live.models), None), self._here)
                permission = Permission(meter=None, role=AGENT, upstreams=routes.upstreams, whole_api=True)
                gateway.admit(permission, in_process=True)
        try:
            yield
        finally:
            if gateway:
                gateway.dismiss(None)

    def after_fork(self) -> None:
        """A client that was made on import has the parent's address and token. Lead it to this fork's gateway."""
        parents, self._gateway = self._gateway, None
        if parents is None:
            return
        own = self._started()
        own.standing_token = parents.standing_token
        connect = socket.socket.connect

        def redirected(sock: socket.socket, address: Any) -> None:
            connect(sock, ("127.0.0.1", own.port) if address == ("127.0.0.1", parents.port) else address)

        socket.socket.connect = redirected  # type: ignore[method-assign, assignment]

    def close(self) -> None:
        if self._gateway:
            self._gateway.close()

    def _routes_now(self, harness: HarnessInfo, model: str | None) -> Routes:
        """Worked out again only if a test has changed the environment."""
        environment = os.environ.copy()
        environment.pop("PYTEST_CURRENT_TEST", None)
        if environment != self._environment:
            self._environment, self._routes = environment, {}
        if (harness, model) not in self._routes:
            self._routes[harness, model] = Routes(self._settings, harness, model, self._here)
        return self._routes[harness, model]

    def _started(self) -> "Gateway":
        if self._gateway is None:
            from pytest_kbench.gateway.server import Gateway

            self._gateway = Gateway()
        return self._gateway
