"""The key config: one TOML file that serves the generator and the detector."""

import hashlib
import io
import os
import re
import tomllib
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from dipmark_vllm.errors import ConfigError
from dipmark_vllm.scheme.watermark import SchemeName, Watermark

CONFIG_VARIABLE = "DIPMARK_CONFIG"
DEFAULT_THRESHOLD = 1e-4
DEFAULT_TEXTS_PER_HOUR = 600
KEYGEN_HINT = "Make one with `dipmark keygen --tokenizer MODEL`."
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$"
MAX_CONFIG_BYTES = 16 << 20  # about 50,000 keys
SCHEME_SETTINGS = {"layered": ("window", "layers"), "paper": ("window", "alpha", "gamma")}

RateLimit = int | Literal["unlimited"]
Policy = Literal["default-on", "default-off", "always", "required"]
State = Literal["active", "standby", "retired"]
RetiredReason = Literal["routine", "leaked"]
Name = Annotated[str, Field(pattern=NAME_PATTERN)]  # of a key, a tenant or an analyst
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Temperature = Annotated[float, Field(ge=0.01, le=2)]
TopP = Annotated[float, Field(gt=0, le=1)]
MinP = Annotated[float, Field(ge=0, lt=1)]

_SECRET = re.compile(r"[0-9a-fA-F]{32}")
_LIKE_A_SECRET = re.compile(r"[0-9a-fA-F]{12,}")  # a typo may have cut it


class _Table(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, hide_input_in_errors=True, defer_build=True
    )


class Key(_Table):
    """One `[keys.ID]` table. Once loaded, `secret` is set even where the file gave `secret_file`."""

    secret: SecretStr
    secret_file: str | None = None
    scheme: SchemeName = Watermark.scheme
    window: int = Field(Watermark.window, ge=1, le=8)
    layers: int = Field(Watermark.layers, ge=1, le=32)
    alpha: float = Field(Watermark.alpha, gt=0, le=0.5)
    gamma: float = Field(Watermark.gamma, gt=0, lt=1)
    tokenizer: str = Field(min_length=1)
    tokenizer_fingerprint: Digest | None = None
    detector_model: str | None = Field(None, min_length=1)
    tenant: Name | None = None
    retired: bool = False
    retired_reason: RetiredReason | None = None
    activated_at: datetime | None = None
    retired_at: datetime | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_secret_file(cls, table: Any, info: ValidationInfo) -> Any:
        if not isinstance(table, dict) or not isinstance(table.get("secret_file"), str):
            return table
        if "secret" in table:
            raise ValueError("give secret or secret_file, not both")
        file = resolve(table["secret_file"], info.context["folder"] if info.context else Path())
        secret = _read(file, "secret_file").strip()
        if not _SECRET.fullmatch(secret):
            raise ValueError(f"secret_file {file} must hold 32 hexadecimal digits and nothing else")
        return {**table, "secret": secret}

    @field_validator("secret")
    @classmethod
    def _is_16_bytes(cls, secret: SecretStr) -> SecretStr:
        if not _SECRET.fullmatch(secret.get_secret_value()):
            raise ValueError("must be 32 hexadecimal digits")
        return secret

    @field_validator("detector_model")
    @classmethod
    def _is_not_a_url(cls, model: str | None) -> str | None:
        if model is not None and "://" in model:
            raise ValueError("must be a hub name or a folder, so that a config never sends text anywhere")
        return model

    @model_validator(mode="after")
    def _has_a_reason_only_if_retired(self) -> Self:
        if self.retired_reason is not None and not self.retired:
            raise ValueError("retired_reason needs retired = true")
        return self

    @property
    def watermark(self) -> Watermark:
        secret = bytes.fromhex(self.secret.get_secret_value())
        return Watermark(secret, self.scheme, self.window, self.layers, self.alpha, self.gamma)

    @cached_property
    def fingerprint(self) -> str:
        """A one-way digest of all that a generator and a detector must agree on. It is safe to publish."""
        shape = self.gamma if self.scheme == "paper" else self.layers
        fields = f"dipmark key {self.scheme} {self.window} {shape} ".encode()
        return hashlib.sha256(fields + self.watermark.secret).hexdigest()[:16]

    @cached_property
    def draw_fingerprint(self) -> str:
        """All that two ranks must agree on to draw alike, which includes the α that no detector sees."""
        return f"{self.fingerprint} {self.alpha}"


class Floor(_Table):
    """The `[floor]` table: the least freedom that a request's sampling settings must leave."""

    temperature: Temperature = 0.4
    top_p: TopP = 0.5
    min_p: MinP = 0.4  # the highest that passes
    raise_requests: bool = False


class TenantFloor(_Table):
    """A tenant's `floor`. What it leaves out is the config's."""

    temperature: Temperature | None = None
    top_p: TopP | None = None
    min_p: MinP | None = None
    raise_requests: bool | None = None


class Tenant(_Table):
    """One `[tenants.NAME]` table. Its keys are those that name it."""

    revoked: bool = False  # the digests stay, so that their holder can be told why she is refused
    policy: Policy | None = None
    floor: TenantFloor = Field(default_factory=lambda: TenantFloor())
    api_key_sha256: list[Digest] = []  # without any, it is served only through the gateway
    probe_sha256: list[Digest] = []  # those of `api_key_sha256` whose requests are counted apart
    shared_key: bool = False  # it has keys of its own, and marks with everyone's until one is activated


class Analyst(_Table):
    """One `[analysts.NAME]` table."""

    revoked: bool = False
    api_key_sha256: list[Digest] = []
    texts_per_hour: RateLimit = DEFAULT_TEXTS_PER_HOUR

    @field_validator("texts_per_hour", mode="before")
    @classmethod
    def _is_a_rate_limit(cls, value: object) -> object:
        """The union's own error would name each of its members as a field."""
        if value == "unlimited" or (type(value) is int and value >= 1):
            return value
        raise ValueError('must be a whole number from 1 up, or "unlimited"')


class KeyConfig(_Table):
    format: Literal[1]
    active: list[str]  # a single id in the file becomes a list of one
    policy: Policy = "default-on"
    threshold: float = Field(DEFAULT_THRESHOLD, gt=0, lt=1)
    short_requests: Literal["serve", "refuse"] = "serve"
    trusted_tenant_header: str | None = Field(None, pattern=r"^[A-Za-z0-9-]+$")
    floor: Floor = Field(default_factory=lambda: Floor.model_construct())
    keys: dict[Name, Key] = Field(min_length=1)
    tenants: dict[Name, Tenant] = {}
    analysts: dict[Name, Analyst] = {}

    _folder: Path = Path()

    @field_validator("active", mode="before")
    @classmethod
    def _as_list(cls, active: Any) -> Any:
        return [active] if isinstance(active, str) else active

    @model_validator(mode="after")
    def _active_keys_can_mark(self) -> Self:
        first_of_its_kind: dict[tuple[str, str | None], str] = {}
        for key_id in self.active:
            if key_id not in self.keys:
                raise ValueError(f"active: there is no [keys.{key_id}] table")
            key = self.keys[key_id]
            if key.retired:
                raise ValueError(f"active: key {key_id} is retired, so it cannot mark new text")
            kind = key.tokenizer_fingerprint or key.tokenizer, key.tenant
            rival = first_of_its_kind.setdefault(kind, key_id)
            if rival != key_id:
                raise ValueError(f"active: keys {rival} and {key_id} have the same tokenizer; choose one")
        return self

    @model_validator(mode="after")
    def _tenants_are_distinct(self) -> Self:
        for key_id, key in self.keys.items():
            if key.tenant is not None and key.tenant not in self.tenants:
                raise ValueError(f"keys.{key_id}.tenant: there is no [tenants.{key.tenant}] table")
        holders: list[Tenant | Analyst] = [*self.tenants.values(), *self.analysts.values()]
        digests = [digest for holder in holders for digest in holder.api_key_sha256]
        if len(set(digests)) < len(digests):
            raise ValueError("api_key_sha256: one API key is listed twice, so its holder would be unclear")
        return self

    @property
    def folder(self) -> Path:
        """Where the config's relative paths start."""
        return self._folder

    def files(self) -> list[Path]:
        """The secret files and tokenizers that the keys name."""
        names = [name for key in self.keys.values() for name in (key.secret_file, key.tokenizer) if name]
        return [resolve(name, self.folder) for name in dict.fromkeys(names)]

    def floor_of(self, tenant: str | None) -> Floor:
        if tenant not in self.tenants:
            return self.floor
        return self.floor.model_copy(update=self.tenants[tenant].floor.model_dump(exclude_none=True))

    def state_of(self, key_id: str) -> State:
        return _state(self.keys[key_id], key_id in self.active)

    def states(self) -> dict[str, State]:
        active = set(self.active)
        return {key_id: _state(key, key_id in active) for key_id, key in self.keys.items()}

    @staticmethod
    def folder_of(path: Path) -> Path:
        """The folder of the file itself, so that a link to a config means the same as the config."""
        folder = Path(os.path.realpath(path)).parent
        # Kubernetes links each mounted file into a hidden folder, `..TIMESTAMP`, which it later deletes.
        return folder.parent if folder.name.startswith("..") else folder

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None) -> Self:
        """Read the config at `path`, or else the one that DIPMARK_CONFIG names."""
        file = config_path(path)
        return cls.parse(read_config_text(file), file)

    @classmethod
    def parse(cls, text: str, path: Path) -> Self:
        """Check `text` as the contents of the config at `path`."""
        folder = cls.folder_of(path)
        try:
            config = cls.model_validate(tomllib.loads(text), context={"folder": folder})
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            problems = f"not valid TOML: {error}"
        except ValidationError as error:
            problems = "; ".join(_describe(problem["loc"], problem["msg"]) for problem in error.errors())
        else:
            config._folder = folder
            return config
        # Raised out here because both exceptions hold the text. A secret may also sit in the wrong field.
        raise ConfigError(f"{path}: {_LIKE_A_SECRET.sub('<hidden>', problems)}")


def resolve(name: str, folder: Path) -> Path:
    """What a path in a config means. Every reader of such a path comes here, so that all agree."""
    return folder / os.path.expanduser(name)


def config_path(path: str | os.PathLike[str] | None = None) -> Path:
    """`path`, or else DIPMARK_CONFIG. The file need not exist."""
    named = path or os.environ.get(CONFIG_VARIABLE)
    if not named:
        raise ConfigError(f"No key config: pass --config or set {CONFIG_VARIABLE}. {KEYGEN_HINT}")
    return Path(named).expanduser()


def read_config_text(path: Path) -> str:
    return _read(path, "the key config", f"There is no key config at {path}. {KEYGEN_HINT}")


def read_bounded(path: Path) -> bytes:
    """One byte more than a config may have at most, so that a file which is too large shows as such."""
    with path.open("rb") as file:
        start = file.read(io.DEFAULT_BUFFER_SIZE)  # a large read allocates all that it asks for
        is_whole = len(start) < io.DEFAULT_BUFFER_SIZE
        return start if is_whole else start + file.read(MAX_CONFIG_BYTES + 1 - len(start))


def decode(contents: bytes, errors: str = "strict") -> str:
    return io.TextIOWrapper(io.BytesIO(contents), "utf-8-sig", errors).read()


def _read(path: Path, what: str, if_missing: str | None = None) -> str:
    try:
        contents = read_bounded(path)
        if len(contents) <= MAX_CONFIG_BYTES:
            return decode(contents)
        cause = f"it is larger than {MAX_CONFIG_BYTES >> 20} MiB"
    except OSError as error:
        if if_missing and isinstance(error, FileNotFoundError):
            raise ConfigError(if_missing) from None
        cause = str(error.strerror)
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text; save it as UTF-8"
    raise ConfigError(f"Cannot read {what} {path}: {cause}")


def _state(key: Key, is_active: bool) -> State:
    if is_active:
        return "active"
    return "retired" if key.retired else "standby"


def _describe(location: tuple[int | str, ...], message: str) -> str:
    message = message.removeprefix("Value error, ").replace("Extra inputs are not permitted", "unknown field")
    if message == "unknown field" and location[-1] in Floor.model_fields:
        message = "belongs in [floor] or [tenants.NAME.floor]"
    elif message == "unknown field" and location[-1] in KeyConfig.model_fields:
        message = "belongs above the first [keys.ID] table"
    return f"{'.'.join(map(str, location))}: {message}" if location else message
