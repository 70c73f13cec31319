"""Measure a model's loss on a few generated questions, and add a quality check of our own."""

import argparse
from pathlib import Path

import pymlxc as mlx

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Peru": "Lima",
    "Australia": "Canberra",
    "Morocco": "Rabat",
}


def question(country: str) -> mlx.Message:
    return mlx.Message("user", f"What is the capital of {country}?")


def answers_correctly(model: mlx.Model) -> mlx.EvalQualityProbe:
    """A probe that generates, which a loss alone never does."""

    def check(context: mlx.EvalQualityContext) -> mlx.EvalQualityCheck:
        right = [
            city
            for country, city in CAPITALS.items()
            if city in model.chat([question(country)], max_tokens=16)
        ]
        share = len(right) / len(CAPITALS)
        return mlx.EvalQualityCheck(pass_=share >= 0.5, score=share, detail=", ".join(right))

    return mlx.EvalQualityProbe("answers_correctly", check)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--adapter", default="", help="evaluate the model with this adapter")
    parser.add_argument("--out", type=Path, default=Path("eval-example"))
    args = parser.parse_args()

    rows = [
        {"messages": [question(country), mlx.Message("assistant", f"It is {city}.")]}
        for country, city in CAPITALS.items()
    ]
    with mlx.load_model(args.model) as model:
        config = mlx.EvalConfig(
            batch=mlx.DatasetBatchConfig(batch_size=4),
            adapter_path=args.adapter,
            quality_probes=[answers_correctly(model)],
        )
        report = mlx.run_model_eval(model, rows, config)

    metrics = report.metrics
    print(f"loss {metrics.loss:.3f}, perplexity {metrics.perplexity:.2f}, {metrics.tokens} tokens")
    for check in report.quality.checks:
        print(f"  {'pass' if check.pass_ else 'FAIL'}  {check.name}  {check.detail}")
    report.save(args.out / "report.json")
    print(f"The full report is in {args.out / 'report.json'}.")


if __name__ == "__main__":
    main()
