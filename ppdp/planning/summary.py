"""A run in a few lines, as `plan` and `train` print it."""

from pathlib import Path

from ppdp.config import Config
from ppdp.config.schema import ParallelConfig
from ppdp.console import say
from ppdp.models.spec import ModelSpec, count_parameters
from ppdp.privacy.plan import PrivacyPlan
from ppdp.run.statement import PrivacyStatement, round_up


def describe_layout(parallel: ParallelConfig) -> str:
    processes = parallel.processes
    degrees = (
        f"dp {parallel.dp_degree or 1} x sharding {parallel.sharding_degree} x mp {parallel.mp_degree} "
        f"x pp {parallel.pp_degree}"
    )
    options = [f"stage {parallel.sharding_stage}"] if parallel.sharding_degree > 1 else []
    options += [name for name in ("sequence_parallel", "recompute", "offload") if getattr(parallel, name)]
    return ", ".join([f"{degrees} = {processes} process{'es' if processes > 1 else ''}", *options])


def describe_run(config: Config, spec: ModelSpec, plan: PrivacyPlan, statement: PrivacyStatement) -> list[str]:
    weights, trained = count_parameters(spec)
    privacy = "off"
    if plan.enabled:
        privacy = (
            f"{statement.headline()}; "
            f"noise multiplier {plan.noise_multiplier:.4g}, clipping bound {plan.max_grad_norm:g}"
        )
        privacy += f", noise correlated over {plan.noise_block} steps" if plan.noise_block > 1 else ""
    lines = [
        f"Model    {config.model.name_or_path}: {weights:,} parameters, {trained:,} trained",
        f"Recipe   {config.recipe} on {plan.units:,} {plan.unit}s",
        f"Steps    {plan.steps:,}, of {plan.batch_size:,} {plan.unit}s on average (sample rate {plan.sample_rate:.4g})",
        f"Privacy  {privacy}",
        f"Layout   {describe_layout(config.parallel)}",
    ]
    lines += [
        f"Corpus   {paths[0]}: {one.units:,} {plan.unit}s at sample rate {one.sample_rate:.4g}, "
        f"epsilon {round_up(one.epsilon)}"
        for paths, one in zip(config.data.corpora, statement.corpora, strict=False)
    ]
    if holdout := statement.holdout:
        lines.append(
            f"Holdout  {100 * holdout.fraction:g}% of the {plan.unit}s, in {holdout.evaluations:,} evaluations "
            f"with noise multiplier {holdout.noise_multiplier:.4g}"
        )
    return lines + [
        f"Earlier  the starting model was already trained with {spent.summary()}"
        + ("" if statement.total_epsilon and spent.guaranteed and spent.unit == plan.unit else ", which is in no total")
        for spent in statement.earlier
    ]


def show_summary(
    config: Config,
    spec: ModelSpec,
    plan: PrivacyPlan,
    statement: PrivacyStatement,
    warnings: list[str],
    resumed: Path | None,
) -> None:
    lines = [*describe_run(config, spec, plan, statement), f"Output   {config.train.output_dir}"]
    if resumed:
        lines.append(f"Resuming from {resumed}")
    say(*lines, *(f"Warning: {warning}" for warning in warnings))
