"""Speed, memory and agreement, measured beside transformers and CTranslate2."""
