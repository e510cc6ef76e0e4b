"""Files in and out. common.py imports by name what the scripts use, and a script imports only that.

A file imports only from those above it, and none imports common.py.

  base         UserError, ranks, printing, atomic files, the cache
  commands     flags, and how a mistake ends in one line
  reader       how a data set is to be read
  copies       which images are copies of one picture
  images       decoding image files
  data         Split and Data; holding out; the images that a checkpoint was trained on
  tables       what is written in a table of labels
  folders      what the folders of images say
  arrays       what is written in a .npz
  encoders     files of weights, other projects' encoders, and the user's own code
  items        what is in one item of a Dataset
  from_python  arrays and Datasets become a .npz or a folder in the cache
  manifest     which column is the class, the split and the group
  own          a user's files: their groups, and the splits that we draw
  migrate      a run of an older format becomes one of today's
  pasts        the sides that an earlier run dealt, and the images that it learnt
  downloads    finding, fetching and unpacking a published file
  named        the published data sets
  runs         checkpoints, and the folder of a run or an evaluation
  loading      from the data flags to a Data
  evaluating   one reading of the data, for all of an evaluation's checkpoints
  pictures     what people look at
  chunks       the pictures and scores of DisCont and MIX
  partitions   keeping, describing and drawing partitions
  reports      what people read
"""
