"""What is written for each `format` of a JSON string: its usual, valid forms."""

_YEAR = "[1-9][0-9]{3}"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"  # The multiples of 4 from 04 to 96.
_LEAP_YEAR = f"(?:[1-9][0-9]{_FOURTH}|(?:[2468][048]|[13579][26])00)"
_UP_TO_28 = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])"
_DAY = f"(?:{_UP_TO_28}|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR_AND_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR_AND_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,6}})?(?:Z|[+-]{_HOUR_AND_MINUTE})"
_HOST = r"(?:[a-z0-9]+(?:-[a-z0-9]+)*\.)+[a-z]{2,}"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": rf"[A-Za-z0-9]+(?:[._+-][A-Za-z0-9]+)*@{_HOST}",
    "uri": rf"https?://{_HOST}(?:/[A-Za-z0-9._~/?=&+-]*)?",
}
