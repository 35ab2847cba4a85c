from feedline.loading.objectives.vocabulary import Vocabulary as Vocabulary  # SHIM
