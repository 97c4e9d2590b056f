"""A task's Compose file: its variables and paths filled in, and all that it asks of the host found.

The compose tool gets what we have read, never the file, so nothing can mean more to it than it did to us.
"""

import graphlib
import io
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from pytest_kbench.checks.shape import Place
from pytest_kbench.checks.yaml_file import read_yaml
from pytest_kbench.harbor.task import HarborTask, broken_task
from pytest_kbench.harbor.task_toml import read_text
from pytest_kbench.records.errors import TrialError, UsageError, choices
from pytest_kbench.records.sandbox import MAIN, Compose, ComposeService, Image, SandboxSpec

_HARMLESS = re.compile(
    "cap_drop|command|cpu_shares|cpus|cpuset|dns|dns_opt|dns_search|domainname|entrypoint|environment|expose|"
    "extra_hosts|group_add|healthcheck|hostname|init|mem_limit|mem_reservation|memswap_limit|networks|pids_limit|"
    "read_only|restart|shm_size|stdin_open|stop_signal|sysctls|tmpfs|tty|ulimits|user|volumes|working_dir|deploy"
)
"""Any other key counts as asking for the host, so that one which we do not know cannot slip through."""
_DROPPED = re.compile("x-.*|ports|labels|annotations|logging|platform|pull_policy|stop_grace_period|develop")
"""Published ports would collide, and the services do not need them to reach each other."""
_OWN_CAPABILITIES = re.compile(
    "(?i)(CAP_)?(AUDIT_WRITE|CHOWN|DAC_OVERRIDE|FOWNER|FSETID|KILL|NET_BIND_SERVICE|NET_RAW|SETFCAP|SETGID|SETPCAP|"
    "SETUID|SYS_CHROOT|SYS_PTRACE|IPC_LOCK)"
)
_UNSAFE_IF_KEPT = re.compile("x-podman.*|annotations|logging")
_TEXTS = ("user", "restart", "hostname")
"""Here `0` and `no` do not mean off."""
_USE_HARBOR = " Run it with Harbor itself."
_CONDITIONS = ("service_started", "service_healthy", "service_completed_successfully")
_NAME = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)
_VARIABLE = re.compile(
    r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?:(:?[-+?])((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*))?\}|\{)"
)
_LOGS = {"VERIFIER_LOGS": "verifier", "AGENT_LOGS": "agent", "ARTIFACTS": "artifacts"}
"""Older tasks mount these by Harbor's variables. Here each is a volume."""


def read_compose(task: HarborTask, spec: SandboxSpec, add_secret: Callable[[str], None]) -> Compose:
    """`spec` is what `main` has without the file."""
    try:
        return _ComposeReader(task, spec, add_secret).compose()
    except UsageError as error:
        raise broken_task(str(error)) from error


def asks_as_written(task: HarborTask, spec: SandboxSpec, add_secret: Callable[[str], None]) -> list[str]:
    """What the file asks of the host where Harbor runs it unchanged. What we cannot read may ask anything."""
    try:
        return [*_ComposeReader(task, spec, add_secret, as_written=True).compose().asks_of_host]
    except (UsageError, TrialError) as error:
        if isinstance(error, TrialError) and error.kind == "missing_variable":
            raise
        return [f"it cannot be checked: {str(error).removesuffix(_USE_HARBOR)}"]


class _ComposeReader:
    def __init__(
        self, task: HarborTask, spec: SandboxSpec, add_secret: Callable[[str], None], as_written: bool = False
    ) -> None:
        assert task.compose_file and spec.image
        self._as_written = as_written
        self._binds: dict[Place, tuple[Path, bool]] = {}
        """Each mount's source, and whether it is read-only."""
        self._task, self._image, self._add_secret = task, spec.image, add_secret
        self._document = read_yaml(task.compose_file)
        self._asks: list[str] = []
        self._volumes: dict[str, Any] = {}
        self._known = {
            **spec.env,
            "CONTEXT_DIR": str(task.context.absolute()),
            "MAIN_IMAGE_NAME": "main",
            "PREBUILT_IMAGE_NAME": spec.image.name or "",
            "CPUS": f"{spec.cpus or 0:g}",
            "MEMORY": f"{spec.memory_mb or 0}M",
            **{f"HOST_{name}_PATH": f"logs-{folder}" for name, folder in _LOGS.items()},
            **{f"ENV_{name}_PATH": f"/logs/{folder}" for name, folder in _LOGS.items()},
        }
        self._defaults: dict[str, str] = {}
        if (task.context / ".env").is_file():
            self._defaults = self._env_file(".env", ())

    def compose(self) -> Compose:
        file = self._mapping(self._filled(self._document.value, ()), ())
        for key in sorted(file.keys() & {"include", "secrets", "configs"}):
            raise self._unsupported((key,))
        self._check_dropped(file, ())
        networks, self._volumes = (self._resources(file, kind) for kind in ("networks", "volumes"))
        written: dict[str, Any] = {MAIN: {}} | self._mapping(file.get("services"), ("services",))
        services = {}
        for name, keys in written.items():
            keys = dict(self._mapping(keys, place := ("services", name)))
            try:
                if not keys.pop("profiles", None) or self._as_written:  # `.env` can turn a profile on
                    services[name] = self._service(name, keys)
            except (TypeError, AttributeError, LookupError, ValueError) as error:
                raise self._document.refusal(place, f"this is not a Compose service ({error!r})") from error
        for name, service in services.items():
            for other in sorted(service.waits_for.keys() - services.keys()):
                raise self._document.refusal(
                    ("services", name), f"no service {other!r}. {choices(other, services)}"
                )
            networks |= {used: {} for used in service.settings.get("networks", ()) if used not in networks}
        writable = {source for source, read_only in self._binds.values() if not read_only}
        for mount, (source, _) in self._binds.items():
            if not writable.isdisjoint(source.parents):
                self._ask(
                    mount, " (inside a writable mount, where a service could make it a link to the host)"
                )
        needed = {MAIN, *(() if self._task.tests_in_image else self._task.other_services)}
        for name in sorted(needed - services.keys()):
            raise self._document.refusal(
                (), f"the task needs the service {name!r}. {choices(name, services)}"
            )
        try:
            order = list(
                graphlib.TopologicalSorter({n: s.waits_for for n, s in services.items()}).static_order()
            )
        except graphlib.CycleError as error:
            raise self._document.refusal((), f"{', '.join(error.args[1][1:])} wait for each other") from error
        return Compose(
            services={name: services[name] for name in order},
            networks=networks,
            volumes=self._volumes,
            asks_of_host=tuple(self._asks),
        )

    def _resources(self, file: dict[str, Any], kind: str) -> dict[str, Any]:
        """The networks or volumes. Each trial has its own, under names of ours, unless they are `external`."""
        found = {}
        for name, written in self._mapping(file.get(kind), (kind,)).items():
            keys = self._mapping(written, (kind, self._name(name, (kind, name))))
            found[name] = {
                key: keys[key]
                for key in ("external", "internal", "driver_opts")
                if keys.get(key) and not _is_off(keys[key])
            }
            if keys.get("ipam") or keys.get("driver", "local") not in ("bridge", "local"):
                raise self._unsupported((kind, name, "ipam" if keys.get("ipam") else "driver"))
            if "external" in found[name]:
                found[name] = {"external": True, "name": keys.get("name", name)}
            for key in found[name].keys() & {"external", "driver_opts"}:
                self._ask((kind, name, key))
            self._check_dropped(keys, (kind, name))
            if self._as_written and keys.get("name"):  # it may be one that the host has already
                self._ask((kind, name, "name"))
        return found

    def _check_dropped(self, keys: dict[str, Any], place: Place) -> None:
        for key in filter(_UNSAFE_IF_KEPT.fullmatch, keys if self._as_written else ()):
            self._ask((*place, key))

    def _service(self, name: str, keys: dict[str, Any]) -> ComposeService:
        place = "services", self._name(name, ("services", name))
        limits = (deploy := keys.pop("deploy", None) or {}).get("resources", {})
        if (
            "extends" in keys
            or limits.get("reservations", {}).get("devices")
            or deploy.get("replicas", 1) != 1
        ):
            raise self._unsupported((*place, "extends" if "extends" in keys else "deploy"))
        if limits := {
            key: str(value) for key, value in limits.get("limits", {}).items() if value not in ("0", "0M")
        }:
            keys["deploy"] = {"resources": {"limits": limits}}
        image = self._image_of(name, keys.pop("image", None), keys.pop("build", None))
        waits_for = {}
        for other, how in _as_mapping(keys.pop("depends_on", None)).items():
            waits_for[other] = condition = (how or {}).get("condition", _CONDITIONS[0])
            if condition not in _CONDITIONS:
                raise self._document.refusal((*place, "depends_on", other), choices(condition, _CONDITIONS))
        for link in keys.pop("links", ()):
            if ":" in link:
                raise self._unsupported((*place, "links"))
            waits_for.setdefault(link, _CONDITIONS[0])
        alias = [keys.pop("container_name")] if "container_name" in keys else []
        if (mode := keys.get("network_mode", "bridge")) == "bridge":
            keys.pop("network_mode", None)
            keys["networks"] = {
                self._name(network, place): {
                    "aliases": [self._name(one, place) for one in (*(how or {}).get("aliases", ()), *alias)]
                }
                for network, how in _as_mapping(keys.get("networks") or ["default"]).items()
            }
        elif mode.startswith("service:"):
            waits_for.setdefault(mode.removeprefix("service:"), _CONDITIONS[0])
        keys["environment"] = self._environment(keys.pop("env_file", []), keys.get("environment"), place)
        keys["extra_hosts"] = [
            f"{host}:{to}" for host, to in _as_mapping(keys.get("extra_hosts"), "[=:]").items()
        ]
        keys["sysctls"] = _as_mapping(keys.get("sysctls"))
        mounts = enumerate(keys.get("volumes") or ())
        keys["volumes"] = [self._mount(mount, (*place, "volumes", number)) for number, mount in mounts]
        for key in ("command", "entrypoint"):
            if (words := keys.pop(key, None)) is not None:
                keys[key] = shlex.split(words) if isinstance(words, str) else [str(word) for word in words]
        if isinstance(keys.get("user"), int):
            keys["user"] = str(keys["user"])
        self._check_dropped(keys, place)
        settings = {
            key: value
            for key, value in keys.items()
            if not _is_off(value) or key in _TEXTS
            if value is not None and not _DROPPED.fullmatch(key)
        }
        for key, value in settings.items():
            if not _stays_inside(key, value):
                self._ask((*place, key))
        return ComposeService(image=image, settings=settings, waits_for=waits_for)

    def _image_of(self, service: str, name: str | None, build: Any) -> Image:
        place, timeout_s = ("services", service, "build"), self._image.timeout_s
        if build is None or (service == MAIN and self._image.name and name is None):
            # As in Harbor, a Dockerfile for `main` wins over the name that the file gives its image.
            if service == MAIN and (name is None or (self._task.dockerfile and not self._image.name)):
                return self._image
            if not name:
                raise self._document.refusal(place, "a service needs `image` or `build`")
            return Image(name=str(name), timeout_s=timeout_s)
        build = {"context": build} if isinstance(build, str) else build
        for key in sorted(build.keys() - {"context", "dockerfile", "args", "target"}):
            raise self._unsupported((*place, key))
        context = self._path(build.get("context", "."), place)
        dockerfile = self._path(str(context / build.get("dockerfile", "Dockerfile")), place)
        flags = [f"--build-arg={key}={value}" for key, value in self._variables(build.get("args")).items()]
        flags += [f"--target={build['target']}"] if "target" in build else []
        return Image(
            context=context,
            dockerfile=os.path.relpath(dockerfile, context),
            build_flags=tuple(flags),
            timeout_s=timeout_s,
        )

    def _mount(self, mount: Any, place: Place) -> dict[str, Any]:
        if isinstance(mount, str):
            source, target, *how = mount.split(":") if ":" in mount else ("", mount)
            kind = "bind" if source.startswith((".", "/", "~")) else "volume"
            mount = {
                "type": kind,
                "source": source,
                "target": target,
                "read_only": "ro" in "".join(how).split(","),
            }
        kind, source = mount["type"], mount.get("source")
        if not mount["target"].startswith("/") or re.search('[,:"]', f"{source} {mount['target']}"):
            # On the engine's command line, these would start another option of the mount.
            raise self._document.refusal(place, 'the target must be absolute, and no path may have , : or "')
        plain = {
            "type": kind,
            "target": mount["target"],
            "read_only": not _is_off(mount.get("read_only")),
        }
        if kind == "bind":
            if (path := self._path(source, place)).is_relative_to(self._task.folder.resolve()):
                self._binds[place] = path, plain["read_only"]
            return plain | {"source": str(path)}
        if kind not in ("volume", "tmpfs"):
            raise self._unsupported(place)
        if kind == "volume":
            plain["source"] = self._name(source or "-".join(map(str, place[1:])), place)
            self._volumes.setdefault(plain["source"], {})
        return plain

    def _environment(self, files: Any, own: Any, place: Place) -> dict[str, str]:
        variables: dict[str, str] = {}
        for file in files if isinstance(files, list) else [files]:
            file = {"path": file} if isinstance(file, str) else file
            if file.get("required", True) or (self._task.context / file["path"]).exists():
                variables |= self._env_file(file["path"], (*place, "env_file"))
        return variables | self._variables(own)

    def _env_file(self, name: str, place: Place) -> dict[str, str]:
        if not (file := self._path(name, place)).is_relative_to(self._task.folder.resolve()):
            raise self._document.refusal(
                place, f"{name} is outside the task. Name its variables in `environment`."
            )
        values: dict[str, str] = {}
        for line in parse_stream(io.StringIO(read_text(file))):
            if line.key and line.value is not None:
                is_literal = line.original.string.partition("=")[2].lstrip().startswith("'")
                values[line.key] = line.value if is_literal else self._filled(line.value, place, values)
            elif line.error and self._as_written:
                raise UsageError(f"{file}:{line.original.line}: this is not NAME=VALUE")
        return values

    def _variables(self, written: Any) -> dict[str, str]:
        """A name without a value takes the host's."""
        values = {
            key: self._value(key) if value is None else value for key, value in _as_mapping(written).items()
        }
        return {
            k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in values.items() if v is not None
        }

    def _value(self, name: str) -> str | None:
        if name not in self._known and name in os.environ:
            self._add_secret(os.environ[name])
        return self._known.get(name, os.environ.get(name, self._defaults.get(name)))

    def _filled(self, value: Any, place: Place, lines_above: dict[str, str] | None = None) -> Any:
        def substitute(found: re.Match[str]) -> str:
            if found[0] == "$$":
                return "$"
            if found[0] == "${":
                raise self._document.refusal(
                    place, "a `${` starts no variable that we can read. Write $ as $$."
                )
            name, how = found[1] or found[2], found[3] or ""
            if (text := self._value(name)) is None and lines_above:
                text = lines_above.get(name)
            is_set = bool(text) if how.startswith(":") else text is not None
            if how.endswith("?") and not is_set:
                message = f"{self._document.where(place)}: the variable {name} is not set. Export {name}."
                raise TrialError(message, kind="missing_variable")
            if how.endswith("+" if is_set else "-"):
                return _VARIABLE.sub(substitute, found[4])
            return text or ""

        if isinstance(value, dict):
            return {key: self._filled(inner, (*place, key)) for key, inner in value.items()}
        if isinstance(value, list):
            return [self._filled(inner, (*place, number)) for number, inner in enumerate(value)]
        return _VARIABLE.sub(substitute, value) if isinstance(value, str) and "$" in value else value

    def _path(self, written: str, place: Place) -> Path:
        path = Path(os.path.realpath(self._task.context / os.path.expanduser(written)))
        if not path.is_relative_to(self._task.folder.resolve()):
            self._ask(place)
        return path

    def _name(self, name: str, place: Place) -> str:
        if not _NAME.fullmatch(name):
            raise self._document.refusal(place, f"the name {name!r} may have only letters, digits and _.-")
        return name

    def _mapping(self, value: Any, place: Place) -> dict[str, Any]:
        if not isinstance(value, dict | None):
            raise self._document.refusal(place, "this must be a mapping of keys to values")
        return value or {}

    def _ask(self, place: Place, why: str = "") -> None:
        if (where := self._document.where(place) + why) not in self._asks:
            self._asks.append(where)

    def _unsupported(self, place: Place) -> TrialError:
        message = f"{self._document.where(place)}: this part of Compose cannot be run here.{_USE_HARBOR}"
        return TrialError(message, status="unsupported_capability", kind="unsupported_capability")


def _as_mapping(written: Any, between: str = "=") -> dict[str, Any]:
    """Compose takes a list in place of most mappings."""
    if not isinstance(written, list):
        return dict(written or {})
    pairs = (re.split(between, entry, maxsplit=1) for entry in written)
    return {pair[0]: pair[1] if len(pair) > 1 else None for pair in pairs}


def _is_off(value: Any) -> bool:
    return getattr(value, "meaning", value) in (None, False, "false")  # a bare `no` is text with a meaning


def _stays_inside(key: str, value: Any) -> bool:
    match key:
        case "network_mode":
            return bool(value == "none" or value.startswith("service:"))
        case "cap_add":
            return all(map(_OWN_CAPABILITIES.fullmatch, value))
        case "security_opt":
            return all(option.startswith("no-new-privileges") for option in value)
        case "extra_hosts":
            return not any(entry.endswith("host-gateway") for entry in value)
    return bool(_HARMLESS.fullmatch(key))
