"""The data that comes with the template."""

from pathlib import Path

WEATHER = str(Path(__file__).resolve().parent.parent / "raw_data" / "jfk_weather.csv")
