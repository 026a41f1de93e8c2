_target_: steadytrain.tasks.Translation
label_smoothing: 0.0
scores: []  # exact_match, bleu, chrf; any of them makes evaluation decode
bleu_tokenize: 13a  # none, for text that is already tokenised
beam: 1
length_penalty: 1.0
max_length_ratio: 2.0
