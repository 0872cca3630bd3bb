"""The settings that every head has, and choosing them by preset and by name."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from framebank.errors import UsageError
from framebank.spelling import option


class Settings(pydantic.BaseModel, extra="forbid", allow_inf_nan=False):
    """The settings of the trainer, to which each kind of head adds those of its network."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}

    seed: int = Field(0, ge=0, lt=2**63)
    epochs: int = Field(20, ge=0)
    patience: int = Field(4, ge=1)
    """Training stops this many epochs after the best one."""
    batch_size: int = Field(128, ge=2)
    optimiser: Literal["adamw", "rmsprop", "bertadam"] = "adamw"
    lr: float = Field(1e-3, gt=0)
    weight_decay: float = Field(0, ge=0)
    schedule: Literal["constant", "cosine", "plateau", "steps"] = "constant"
    milestones: list[int] = []
    clip_norm: float = Field(2, gt=0)
    average: float = Field(0, ge=0, lt=1)
    """If above 0, what is validated and kept is a moving average of the weights, with this decay a step."""
    validation_share: float = Field(0.1, gt=0, lt=1)

    @classmethod
    def chosen(cls, base: Mapping[str, Any], preset: str | None, given: Mapping[str, Any]) -> Self:
        """Return checked settings, in which `given` overrides the preset, and the preset overrides `base`."""
        if preset not in (None, "default", *cls.PRESETS):
            raise UsageError(f"unknown {option('preset')} {preset!r}; choose default or {', '.join(cls.PRESETS)}")
        values = dict(base) | cls.PRESETS.get(preset or "", {})
        for name, value in given.items():
            name = name.replace("-", "_")
            field = cls.model_fields.get(name)
            if field is None:
                raise UsageError(f"unknown setting {name!r}; choose among {', '.join(cls.model_fields)}")
            is_comma_list = isinstance(field.default, list) and isinstance(value, str)
            values[name] = [item for item in value.split(",") if item] if is_comma_list else value
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            raise UsageError(f"{'.'.join(map(str, problem['loc'])) or 'settings'}: {problem['msg']}") from error
