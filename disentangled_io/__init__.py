"""Files in and out. common.py imports by name what the scripts use, and a script imports only that.

A file imports only from those above it, and none imports common.py.

  base           UserError, the ranks' numbers, printing, Notes
  files          atomic writes, the cache
  downloads      finding, fetching and unpacking published files
  weights        reading weights; EncoderSpec
  own_code       the user's own network and transform
  commands       checking flags; ending a mistake in one line
  reader         the values that say how a data set is read
  images         one image file
  splits         Split and Data; holding out
  decoding       many image files, into the cache
  labels         from a file's values to classes
  arrays         a data set in a .npz
  tables         a table of labels
  folders        a data set in folders
  datasets       the named data sets
  selection      choosing the label, the held-out images and how many to train on
  transfer_sets  the data sets of the IP-IRM paper's Table D.2
  foreign        other projects' encoders, and the hub
  seen           the images that a checkpoint was trained on
  outputs        choosing and claiming an output folder
  older          all that older releases need
  checkpoints    from --checkpoint, --init or --resume to a Checkpoint
  loading        from the data flags to a Data
  scores         accuracies and their intervals
  plots          figures
  health         a run's settings, effective rank and neighbours
  runs           a trainer's folder
  partitions     keeping and drawing partitions
  chunks         the pictures and scores of DisCont and MIX
  features       features in the cache
  comparisons    several runs in one table
  metric_reports  eval_disentangle.py's tables and pictures
"""
