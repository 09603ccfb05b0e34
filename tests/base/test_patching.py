import pytest

from acccheck.base.patching import MissingTarget, Patch, PatchSet


class Base:
    @staticmethod
    def answer():
        return 1


class Derived(Base):
    pass


def plus_one(original):
    return staticmethod(lambda: original() + 1)


def test_patches_are_undone_exactly():
    before = dict(vars(Base)), dict(vars(Derived))
    with PatchSet(Patch(f"{__name__}:{name}.answer", plus_one) for name in ("Base", "Derived")):
        assert (Base().answer(), Derived().answer()) == (2, 3)
    assert (dict(vars(Base)), dict(vars(Derived))) == before


def test_a_patch_of_a_functions_code_is_undone():
    with PatchSet([Patch(f"{__name__}:Base.answer.__code__", lambda _: (lambda: 5).__code__)]):
        assert Base.answer() == 5
    assert Base.answer() == 1


def test_one_missing_target_keeps_all_out():
    patches = [Patch(f"{__name__}:Base.{name}", plus_one) for name in ("answer", "question")]
    with pytest.raises(MissingTarget, match=r"Base\.question"):
        PatchSet(patches).install()
    assert Base.answer() == 1
