"""`nuvec serve`: OpenAI's API over `nuvec.models` and a `BatchService`. Nothing here is public.

A request goes through these modules in turn:

    guard -> app -> queries -> prompts, grammars      on rank 0
    engine -> prompt_cache, batches                   on every rank, in each step
    sampling -> answers -> replies                    on rank 0
"""
