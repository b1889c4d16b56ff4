"""Recipes: each is a row format and a loss for one privacy unit."""

from ppdp.config import Config
from ppdp.recipes.base import Recipe
from ppdp.recipes.classify import Classify
from ppdp.recipes.dpo import Dpo
from ppdp.recipes.pretrain import Pretrain
from ppdp.recipes.sft import Sft

__all__ = ["Recipe", "make_recipe"]

_RECIPES: dict[str, type[Recipe]] = {"pretrain": Pretrain, "sft": Sft, "dpo": Dpo, "classify": Classify}


def make_recipe(config: Config) -> Recipe:
    return _RECIPES[config.recipe](config)
