"""Training curves, as a picture and in TensorBoard's format."""

from pathlib import Path

from framebank.system.atomic import published

# This suffix tells framebank's event files from any that a user keeps in the same folder.
_EVENTS_SUFFIX = ".framebank"


def draw_curves(folder: Path, history: list[dict[str, float]]) -> None:
    """Write the loss and the validation results of each epoch to `curves.png` and `tensorboard/`."""
    from matplotlib.figure import Figure
    from torch.utils.tensorboard import SummaryWriter

    names = [name for name in history[-1] if name != "epoch"]
    curves = {name: [(record["epoch"], record[name]) for record in history if name in record] for name in names}
    figure = Figure((3 * len(names), 2.8), layout="constrained")
    for axes, (name, points) in zip(figure.subplots(1, len(names), squeeze=False)[0], curves.items(), strict=True):
        axes.plot(*zip(*points, strict=True), marker=".")
        axes.set(title=name if name == "loss" else f"validation {name}", xlabel="epoch")
    folder.mkdir(parents=True, exist_ok=True)
    with published(folder / "curves.png") as temporary:
        figure.savefig(temporary, format="png")
    for earlier in folder.glob(f"tensorboard/events.out.tfevents.*{_EVENTS_SUFFIX}"):
        earlier.unlink()
    with SummaryWriter(str(folder / "tensorboard"), filename_suffix=_EVENTS_SUFFIX) as writer:
        for name, points in curves.items():
            for epoch, value in points:
                writer.add_scalar("loss" if name == "loss" else f"validation/{name}", value, epoch)
