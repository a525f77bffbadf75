import click


@click.command("compare")
@click.argument("names", nargs=-1, required=True, metavar="A [B]")
@click.option("--json", "as_json", is_flag=True, help="Print only the comparison, as JSON.")
def command(names: tuple[str, ...], as_json: bool) -> None:
    """Tell whether B is better than A, on the tasks that both scored.

    \b
    evalmill compare RUN_A RUN_B                  each variant against its counterpart
    evalmill compare RUN                          the run's two variants
    evalmill compare RUN VARIANT_A VARIANT_B
    evalmill compare RUN_A:VARIANT RUN_B:VARIANT
    """
    from evalmill.aggregate.compare import as_single, compare_named
    from evalmill.aggregate.comparison_page import comparison_page, comparisons_page
    from evalmill.cli.show import show_json, show_page

    found = compare_named(names)
    single = as_single(found)
    if as_json:
        show_json(single or found)
    else:
        show_page(comparison_page(single) if single else comparisons_page(found))
