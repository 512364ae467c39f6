"""Opens a whole, undamaged model, for the commands that compare or combine two."""

from ckptscope.loading.opening import open_undamaged as open_undamaged
