"""`Contract`: what `SpanRows`, `IndexRows`, `Transform` and `Mixture` add to `Rows`."""

from __future__ import annotations

from jaxlm_data.rows.base import Parent, Rows, Settings


class Contract(Rows):
    """Rows that say what they are made of: the three contracts, and `Mixture`.

    These names are not on `Rows`, where they could collide with a subclass's own. *Draws* are rows
    0, 1, … of epoch 0, running on into later epochs.
    """

    def settings(self) -> Settings:
        """Returns everything that decides these rows, as a JSON dict. A saved state holds it, and a
        resume refuses any change in it.

        In a subclass, add your own arguments to `super().settings()`. The corpus and the parent
        rows are checked already.

        >>> class Scaled(jd.Transform):
        ...     def settings(self):
        ...         return super().settings() | {"scale": 2}
        >>> Scaled(jd.Windows(jd.Corpus.from_documents([range(9)]), 4)).settings()
        {'kind': 'Scaled', 'seed': 0, 'scale': 2}
        """
        return {"kind": type(self).__name__, "rows": len(self)}

    def settings_before(self, draws: int) -> Settings | None:
        """Returns only what decides the first `draws` draws, so that a resume may change the rest.

        None says that each draw is the same draw of the parent.
        """
        later_epochs = {"rows": len(self)} if draws > len(self) else {}
        return self.settings() | later_epochs

    def parents(self, draws: int) -> list[Parent]:
        """Returns the rows that the first `draws` draws come from, with their own draws."""
        return []

    def check_draws(self, draws: int) -> None:
        """Raises `ValueError` if so many draws would break a limit of this kind's own."""

    def filler(self) -> dict[str, int]:
        """Returns the value of each column that a row which only fills the last batch clears."""
        fillers = [filler_of(parent.rows) for parent in self.parents(0)]
        return {"mask": 0} | {name: value for each in fillers for name, value in each.items()}


def filler_of(rows: Rows) -> dict[str, int]:
    return rows.filler() if isinstance(rows, Contract) else {"mask": 0}
