"""`pmetal export`"""

from pathlib import Path

import click

from pmetal.cli.options import print_json
from pmetal.export.formats import DTYPES, FORMATS, QUANTISATIONS, target_of


@click.command()
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--format",
    type=click.Choice(FORMATS),
    required=True,
    help="A fused model: gguf for llama.cpp, Ollama and LM Studio, mlx for mlx-lm and LM Studio, "
    "or hf for transformers. Or only the adapter: gguf-lora or peft.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    required=True,
    metavar="DIR",
    help="A new or empty folder.",
)
@click.option("-m", "--model", help="The base model, if it is not where the run says.")
@click.option(
    "--dtype",
    type=click.Choice(DTYPES),
    help="A fused model's type. 16 bits halve its size, and round part of the update away. "
    "Default: float32, or bfloat16 for what --quantise 8 or 4 leaves unquantised.",
)
@click.option(
    "--quantise",
    "--quantize",
    type=click.Choice(list(QUANTISATIONS), case_sensitive=False),
    help="Make a fused model small, and round it more: 8 or 4 bits for mlx, q8_0 for gguf.",
)
@click.option("--trust-remote-code", is_flag=True, help="Let the model's own Python code run.")
@click.option("--repo-id", metavar="OWNER/NAME", help="Upload to this Hub repository.")
@click.option("--public", is_flag=True, help="Make the upload public. Default: private.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def export(
    run: Path,
    format: str,
    output: Path,
    model: str | None,
    dtype: str | None,
    quantise: str | None,
    trust_remote_code: bool,
    repo_id: str | None,
    public: bool,
    as_json: bool,
) -> None:
    """Write a run for another program: as a fused model or an adapter, with a model card."""
    from pmetal.export.export import export_run
    from pmetal.export.upload import check_upload, upload

    if repo_id is not None:
        check_upload(repo_id)
    elif public:
        raise click.UsageError("--public is for an upload. Add --repo-id, or drop it.")
    result = export_run(
        run,
        format,
        output,
        model=model,
        dtype=dtype,
        quantise=quantise,
        trust_remote_code=trust_remote_code,
    )
    url = upload(result.output, repo_id, public=public) if repo_id else None

    if as_json:
        print_json(result.summary(url))
        return
    click.echo(f"Wrote {result.size_bytes / 1e6:,.1f} MB to {result.output}.")
    if result.update_kept is not None:
        precision = target_of(format, dtype, quantise).precision
        click.echo(f"In {precision}, it keeps {result.update_kept:.1%} of the update.")
    if url:
        click.echo(f"Uploaded to {url}.")
    for program, command in result.commands.items():
        click.echo(f"For {program}:\n  {command}")
