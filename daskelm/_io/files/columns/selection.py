"""Which columns of a data set a job uses, and for what."""

from dataclasses import dataclass, field

from daskelm._io.files.columns.schema import Role


@dataclass(frozen=True)
class Selection:
    """Which columns or arrays play which part. By default the inputs are all the rest."""

    targets: tuple[str, ...] = ()
    weight: str | None = None
    features: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()  # carried in a block's ``y``, as an Arrow table
    known_categories: tuple[str, ...] = ()  # of a saved model
    group: str | None = None  # which is no input
    time: str | None = None
    known_times: tuple[str, ...] = ()  # of a saved model
    # Predictions to compare with. Checkpoints know their rows by the repr, and never have these.
    against: str | None = field(default=None, repr=False)
    offset: str | None = field(default=None, repr=False)  # which `labelled_rows` makes known

    @property
    def metadata(self) -> dict[str, str]:
        """The columns that blocks carry beside their inputs, by the name that they have there."""
        named = {
            "groups": self.group,
            "time": self.time,
            "incumbent": self.against,
            "offset": self.offset,
        }
        return {key: name for key, name in named.items() if name}

    @property
    def uses(self) -> list[tuple[str, Role]]:
        """The inputs, the weights, the targets, the metadata and the kept columns, in order."""
        categories = {*self.categorical, *self.known_categories}
        inputs = [*self.features, *filter(None, [self.weight])]
        uses: list[tuple[str, Role]] = [
            (name, "category" if name in categories else "input") for name in inputs
        ]
        uses += [(name, "target") for name in self.targets]
        uses += [
            (name, "category" if key == "groups" else "input")
            for key, name in self.metadata.items()
        ]
        uses += [(name, "kept") for name in self.keep]
        return uses
