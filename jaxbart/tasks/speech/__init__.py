"""The parts of transcribing: windows of sound, the rules of the search, and subtitles."""
