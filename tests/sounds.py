"""Videos whose sound is known."""

from pathlib import Path

from tests.videos import ffmpeg

HERTZ = {"do": 260, "mi": 330, "sol": 390, "la": 440}


def write_tune(path, notes, seconds, colour="red", codec="flac", channels=2):
    """`notes` are each a name with its start and end. Between them there is silence."""
    wave = "+".join([*(f"0.5*sin(2*PI*{HERTZ[name]}*t)*gte(t,{a})*lt(t,{b})" for name, a, b in notes), "0"])
    inputs = [f"color={colour}:s=64x48:r=5:d={seconds}", f"aevalsrc='{wave}':s=44100:d={seconds}"]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    arguments = [word for source in inputs for word in ("-f", "lavfi", "-i", source)]
    options = ["-g", "10", "-c:a", codec, "-ac", str(channels)]
    ffmpeg(*arguments, *options, path)
    return Path(path)
