"""Settings: one typed model, filled from given keys first and RFORK_<KEY> variables second."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from rfork.errors import SettingsError, first_problem, printable
from rfork.net.addresses import clean_host, clean_url, detect_host, is_wildcard
from rfork.net.rotation import SecretFile, clean_secret
from rfork.net.security import Security
from rfork.util.log import logger, parse_bytes

PLANNER_PORT = 1223

# Keys of vllm-ascend's RFork, and ours for the same thing. Their variables are the keys in upper case.
_RFORK_KEYS = {
    "rfork_scheduler_url": "planner",
    "model_url": "model_url",
    "model_deploy_strategy_name": "model_deploy_strategy_name",
    "rfork_seed_advertise_host": "host",
    "rfork_seed_bind_host": "bind_host",
    "rfork_seed_port_base": "listen_port",
    "rfork_request_timeout_sec": "stall_timeout",
    "rfork_heartbeat_interval_sec": "heartbeat_interval",
}
_RFORK_KEYS_WITHOUT_EFFECT = {
    "rfork_seed_timeout_sec": "a seed's ports are open before it is announced",
    "rfork_seed_key_separator": "a key is a digest of the identity",
    "rfork_model_identity_headers": "the planner is sent the key alone",
    "rfork_seed_removal_supported": "removal is tried, and a planner that lacks it is tolerated",
    "rfork_lease_release_max_attempts": "a release is tried three times",
    "rfork_lease_release_retry_interval_sec": "a release is tried three times",
}


def _number_as_text(value: Any) -> Any:
    if isinstance(value, float):
        raise ValueError("put it in quotes: as numbers, 1.1 and 1.10 are the same")
    return str(value) if type(value) is int else value


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _expand_home(path: Path) -> Path:
    try:
        return path.expanduser()
    except RuntimeError:
        raise ValueError(f"{path.parts[0]} has no home folder") from None


def _listed(value: Any, what: str) -> list[str]:
    if isinstance(value, str):
        value = json.loads(value) if re.match(r'\[\s*["\]]', value) else [value]
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValueError(f"expected {what}, as a list or separated by commas")
    return [text for item in value for text in item.replace(",", " ").split()]


def _scheme_of_peers(tls_cert: Path | None, tls_ca: Path | None) -> str:
    return "https" if tls_cert or tls_ca else "http"


_Seconds = Annotated[float, Field(gt=0, le=86400), BeforeValidator(_not_a_bool)]
_Label = Annotated[str, Field(max_length=1024), BeforeValidator(_number_as_text)]
_Host = Annotated[str, AfterValidator(clean_host)]
_Path = Annotated[Path, AfterValidator(_expand_home)]
_AnyCase = BeforeValidator(_lower_case)


class Settings(BaseModel):
    """`Settings` holds all of rfork's settings. Build it with `Settings.resolve`, which also reads the environment."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())

    tls_cert: _Path | None = Field(None, description="PEM certificate: serve HTTP and stream over TLS")
    tls_key: _Path | None = Field(None, description="its PEM key, unless the certificate file holds it")
    tls_ca: _Path | None = Field(None, description="PEM certificates of the authority that signs peers")
    seeds: tuple[str, ...] = Field((), description="seed URLs, host:port or dns://name:port")
    planner: str | None = Field(None, description="planner URL; several, comma-separated, for one store")
    transport: Annotated[Literal["auto", "mooncake", "nixl", "stream"], _AnyCase] = Field(
        "auto", description="how bytes move"
    )
    nics: tuple[str, ...] = Field(
        (), description="RDMA devices that an engine may use, such as mlx5_0,mlx5_1 or ^mlx5_bond*"
    )
    fallback: bool = Field(True, description="read storage when no peer can supply the weights")
    storage_format: str = Field("auto", description="vLLM load format used to read storage")
    storage_config: dict[str, Any] = Field({}, description="extra config of that load format")
    shared_reading: Annotated[Literal["auto", "always", "never"], _AnyCase] = Field(
        "auto",
        description="whether cold replicas share the reading of safetensors; `auto`: if storage is slow",
    )
    serve: bool = Field(True, description="become a seed after loading")
    updates: bool = Field(False, description="let holders of the token update this replica's weights")
    retain: Annotated[Literal["auto", "never"], _AnyCase] = Field(
        "auto", description="whether seeding may keep a host-memory copy"
    )
    layout: Annotated[Literal["auto", "loaded"], _AnyCase] = Field(
        "auto", description="`loaded` rules the processed layout out"
    )
    host: _Host | None = Field(None, description="address to advertise and bind")
    bind_host: _Host | None = Field(None, description="address to bind, where it differs from `host`")
    listen_port: Annotated[int, Field(ge=0, le=65534), BeforeValidator(_not_a_bool)] = Field(
        0, description="first port of this instance's range; 0 picks free ports"
    )
    token_file: _Path | None = Field(None, description="file holding the shared token (or set RFORK_TOKEN)")
    insecure: bool = Field(
        False, description="with no token, trust every user and host. Leave the engines' ports open"
    )
    weights_version: _Label | None = Field(None, description="label that must be equal on both sides")
    content_check: Annotated[Literal["exact", "sampled"], _AnyCase] = Field(
        "exact", description="`sampled` accepts a folder on samples of its tensors"
    )
    caches: Annotated[Literal["auto", "off"], _AnyCase] = Field(
        "auto", description="fork compile caches and small files wherever they can be signed"
    )
    cache_key_file: _Path | None = Field(
        None, description="file holding the key that signs caches (or set RFORK_CACHE_KEY)"
    )
    stall_timeout: _Seconds = Field(10, description="seconds without progress from one seed")
    wait_timeout: _Seconds = Field(300, description="seconds to wait for a busy or loading peer")
    heartbeat_interval: _Seconds = Field(10, description="seconds between announcements to the planner")
    max_readers: Annotated[int, Field(ge=1, le=1024), BeforeValidator(_not_a_bool)] = Field(
        4, description="readers at a time; the others queue"
    )
    max_rate: Annotated[float, Field(ge=1024, allow_inf_nan=False)] | None = Field(
        None, description="bytes a second for all readers together, such as 500MB"
    )
    report_dir: _Path | None = Field(None, description="folder that receives each load's report")
    model_url: _Label | None = Field(None, description="joins the identity")
    model_deploy_strategy_name: _Label | None = Field(None, description="joins the identity")

    @field_validator("seeds", "planner", mode="before")
    @classmethod
    def _clean_urls(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return value
        scheme = _scheme_of_peers(info.data.get("tls_cert"), info.data.get("tls_ca"))
        typed = _listed(value, "addresses")
        if info.field_name == "planner":
            return ",".join(clean_url(text, scheme=scheme, port=PLANNER_PORT) for text in typed) or None
        return tuple(dict.fromkeys(clean_url(text, scheme=scheme, dns=True) for text in typed))

    @field_validator("nics", mode="before")
    @classmethod
    def _clean_nics(cls, value: Any) -> Any:
        """Also as NCCL_IB_HCA and UCX_NET_DEVICES hold them, where a leading ^ is for the whole list."""
        typed = _listed(value, "device names")
        exclude_all = bool(typed) and typed[0].startswith("^")
        nics = []
        for text in typed:
            if not (match := re.fullmatch(r"(\^?)=?([-\w.*?\[\]]{1,64})(:1)?", text, re.ASCII)):
                raise ValueError("expected device names as in /sys/class/infiniband, with no port but :1")
            nics.append(("^" if exclude_all else match[1]) + match[2])
        return tuple(nics)

    @field_validator("storage_config", mode="before")
    @classmethod
    def _parse_json(cls, value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    @field_validator("caches", mode="before")
    @classmethod
    def _off_in_yaml(cls, value: Any) -> Any:
        return "off" if value is False else value

    @field_validator("storage_format")
    @classmethod
    def _not_itself(cls, value: str) -> str:
        if value.lower() == "rfork":
            raise ValueError("name the load format that reads storage, such as auto")
        return value.lower()

    @field_validator("max_rate", mode="before")
    @classmethod
    def _parse_rate(cls, value: Any) -> Any:
        return parse_bytes(value) if isinstance(value, str) else value

    @classmethod
    def resolve(cls, given: Mapping[str, Any] | None = None) -> Self:
        """Validate `given` over the environment, or raise SettingsError."""
        given = dict(given or {})
        for key in given:
            _check_known(str(key))
        values: dict[str, Any] = {}
        origins: dict[str, str] = {}
        variables = {key.upper(): ours for key, ours in _RFORK_KEYS.items()}
        variables |= {f"RFORK_{key.upper()}": key for key in cls.model_fields}
        # In rising order of precedence.
        for source, names in ((os.environ, variables), (given, _RFORK_KEYS), (given, _OWN_KEYS)):
            for name, key in names.items():
                value = source.get(name)
                value = value.strip() if isinstance(value, str) else value
                if value is not None and value != "":
                    values[key], origins[key] = value, name
        for key, why in _RFORK_KEYS_WITHOUT_EFFECT.items():
            if key in given or os.environ.get(key.upper()):
                _warn_once(f"`{key}` has no effect here: {why}")
        for name, nearest in misspelt_variables().items():
            _warn_once(f"{printable(name, 80)} is ignored: did you mean {nearest}?")
        has_token = "token_file" in values or os.environ.get("RFORK_TOKEN", "").strip()
        if origins.get("planner", "").lower() == "rfork_scheduler_url" and not has_token:
            values.setdefault("insecure", True)
            _warn_once(
                "`rfork_scheduler_url` with no token implies `insecure`: set RFORK_TOKEN to guard the seed"
            )
        try:
            settings = cls(**values)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            origin = "" if origins[key] == key else f" (from {origins[key]})"
            raise SettingsError(f"bad rfork setting{origin}: {first_problem(error)}") from None
        settings._check_security()
        return settings

    def _check_security(self) -> None:
        if self.tls_key and not self.tls_cert:
            raise SettingsError("`tls_key` needs `tls_cert`")
        # Reading them now makes a bad file stop the start, not a transfer.
        _ = self.security.server_tls, self.tls_ca and self.security.client_tls
        if {*self.cache_keys()} & {*self.security.tokens()}:
            raise SettingsError(
                "the cache key must differ from the token, which reaches whoever poses as a seed: "
                "make another with `openssl rand -hex 32`"
            )

    @cached_property
    def security(self) -> Security:
        """Return the token and the TLS files."""
        file = SecretFile(self.token_file, "token_file") if self.token_file else None
        token = file.listed()[0] if file else _secret_in("RFORK_TOKEN")
        return Security(token, self.insecure, self.tls_cert, self.tls_key, self.tls_ca, file)

    def cache_keys(self) -> list[str]:
        """Return the keys that sign caches now, the newest first."""
        source = self._cache_key_source
        return source.listed() if isinstance(source, SecretFile) else source

    @property
    def cache_key(self) -> str | None:
        """Return the newest cache key, if one is set."""
        return next(iter(self.cache_keys()), None)

    @cached_property
    def _cache_key_source(self) -> SecretFile | list[str]:
        if self.cache_key_file:
            return SecretFile(self.cache_key_file, "cache_key_file")
        return [key] if (key := _secret_in("RFORK_CACHE_KEY")) else []

    @property
    def peer_scheme(self) -> str:
        """Return the scheme for a peer's address that comes without one."""
        return _scheme_of_peers(self.tls_cert, self.tls_ca)

    @property
    def planners(self) -> list[str]:
        """Return each planner's URL."""
        return self.planner.split(",") if self.planner else []

    @cached_property
    def advertised_host(self) -> str:
        """Return the address at which peers reach this process."""
        named = self.host or self.bind_host
        if named and not is_wildcard(named):
            return named
        peers = [*self.planners, *self.seeds]
        return detect_host(peers, self.stall_timeout) if named or peers else "127.0.0.1"

    def checked_bind_host(self) -> str:
        """Return the address to listen on. It raises SettingsError if that would expose the weights."""
        host = self.bind_host or self.host or self.advertised_host
        self.security.check_may_listen(host)
        return host


_OWN_KEYS = {key: key for key in Settings.model_fields}
_OTHER_VARIABLES = (
    "token cache_key planner_store max_memory max_file_memory cache_dir poll_interval drain_timeout"
)
_INJECTED_BY_KUBERNETES = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d")
_warned: set[str] = set()


def _secret_in(variable: str) -> str | None:
    return clean_secret(os.environ[variable], variable) if os.environ.get(variable, "").strip() else None


def misspelt_variables() -> dict[str, str]:
    """Return the variables that nothing reads, each with the one that it resembles."""
    known = {key.upper() for key in (*_OWN_KEYS, *_OTHER_VARIABLES.split())}
    known |= {key.upper().removeprefix("RFORK_") for key in (*_RFORK_KEYS, *_RFORK_KEYS_WITHOUT_EFFECT)}
    found = {}
    for name in sorted(name for name in os.environ if name.upper().startswith("RFORK_")):
        key = name.upper().removeprefix("RFORK_")
        is_injected = os.environ.get(name, "").startswith("tcp://") or _INJECTED_BY_KUBERNETES.search(name)
        if not (is_injected or (name.isupper() and key in known)):
            for nearest in difflib.get_close_matches(key, known, n=1, cutoff=0.8):
                found[name] = f"RFORK_{nearest}"
    return found


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        logger.warning("rfork: %s", message)


def _check_known(key: str) -> None:
    known = [*_OWN_KEYS, *_RFORK_KEYS, *_RFORK_KEYS_WITHOUT_EFFECT]
    if key in known:
        return
    if (secret := key.lower().removeprefix("rfork_")) in ("token", "cache_key"):
        raise SettingsError(
            f"the {secret.replace('_', ' ')} is never given inline, as vLLM logs it: "
            f"use `{secret}_file` or RFORK_{secret.upper()}"
        )
    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
    raise SettingsError(f"unknown rfork setting `{printable(key, 80)}`: did you mean `{nearest}`?")
