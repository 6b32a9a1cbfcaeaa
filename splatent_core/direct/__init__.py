"""Camera direction: a scene's up axis and subject, camera moves, viewer coordinates and the top-view plot."""
