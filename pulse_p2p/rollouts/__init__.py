"""A volunteer's side of the work that a gateway gives it. None of this needs torch.

transcript  a job and its reply as they travel, and the rules that both ends hold a reply to
volunteer   the session with the gateway, in front of a backend
engines     vLLM and SGLang as such a backend
dialects    what each of them is sent, and answers
files       a version's config and tokenizer, for those who hold no model
"""
