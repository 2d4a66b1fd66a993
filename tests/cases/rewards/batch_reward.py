def score_all(data_sources, solution_strs, ground_truths, extra_infos):
    return [float(wanted in text) for text, wanted in zip(solution_strs, ground_truths, strict=True)]
